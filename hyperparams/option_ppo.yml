default: &default
  policy: MlpPolicy
  n_timesteps: 200000
  n_envs: 16
  n_steps: 64
  batch_size: 256
  n_epochs: 5
  learning_rate: lin_0.002_0.0001
