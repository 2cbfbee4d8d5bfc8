# The expert of gail_hopper.yml.
algos: [ppo]
envs: [Hopper-v5]
seeds: [0]
n_timesteps: 300000
eval_freq: 100000
eval_episodes: 10
n_eval_envs: 10
save_freq: 300000
hyperparams: {n_envs: 16, n_steps: 128, batch_size: 256, n_epochs: 10, learning_rate: lin_0.001, normalize: true}
