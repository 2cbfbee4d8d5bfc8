# Entries marked "Measured" have results in docs/options.md.

default: &default
  policy: MlpPolicy
  n_timesteps: 200000
  n_envs: 16
  train_freq: 4
  gradient_steps: 2
  batch_size: 256
  learning_rate: lin_0.001_0.00001
  normalize: true
  ent_coef: 0.0005

# Measured.
CartPole-v1:
  <<: *default
  n_timesteps: 102400

# Measured.
SB3Ext/FourRooms-v0:
  <<: *default
  n_timesteps: 64000
  normalize: false
  gradient_steps: 1
  learning_rate: 0.001
  ent_coef: 0.001
  n_options: 2
  termination_margin: 0.007
  balance_rate: 0.002
  diversity_coef: lin_0.02_0.01_0.5
