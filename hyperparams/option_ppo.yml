# Entries marked "Measured" have results in docs/options.md.

default: &default
  policy: MlpPolicy
  n_timesteps: 200000
  n_envs: 16
  n_steps: 64
  batch_size: 256
  n_epochs: 5
  learning_rate: lin_0.002_0.0001
  normalize: true

# Measured.
CartPole-v1:
  <<: *default
  n_timesteps: 102400
  gamma: 0.98
  gae_lambda: 0.9

# Measured.
Pendulum-v1:
  <<: *default
  gamma: 0.9
  n_steps: 128

# Measured.
SB3Ext/FourRooms-v0:
  <<: *default
  n_timesteps: 64000
  normalize: false
  learning_rate: 0.001
  option_ent_coef: 0
  usage_ent_coef: 0.6
  diversity_coef: 0.45
