default: &default
  policy: MlpPolicy
  n_timesteps: 200000
  n_envs: 32
  n_steps: 32
  batch_size: 512
  n_epochs: 5
  learning_rate: lin_0.003_0.0001
