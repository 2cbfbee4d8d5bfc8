default: &default
  policy: MlpPolicy
  n_timesteps: 300000
  n_envs: 16
  n_steps: 200
  batch_size: 640
  normalize: true
