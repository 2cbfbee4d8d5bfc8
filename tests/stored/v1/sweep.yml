{algos: [a2c], envs: [CartPole-v1], seeds: [0], n_timesteps: 80, eval_freq: 40, eval_episodes: 2}
