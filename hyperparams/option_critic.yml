default: &default
  policy: MlpPolicy
  n_timesteps: 200000
  n_envs: 16
  train_freq: 4
  learning_rate: lin_0.002_0.0001
  batch_size: 256
