algos: [rainbow]
envs: [CartPole-v1, Acrobot-v1]
seeds: [10, 11, 12]
n_timesteps: 50000
eval_freq: 5000
eval_episodes: 10
n_eval_envs: 10
variants:
  "":
  # Epsilon-greedy, since there is no noise to explore with.
  dueling-double-10-step:
    envs: [CartPole-v1]
    hyperparams: {n_steps: 10, n_atoms: 1, prioritized: false, noisy: false}
  all-off:
    hyperparams: {n_steps: 1, n_atoms: 1, prioritized: false, noisy: false, double: false, dueling: false}
