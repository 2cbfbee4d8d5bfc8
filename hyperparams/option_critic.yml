# An entry differs from the default only in what describes its task: the length, the number of options and normalisation.
# The results are in docs/options.md.

default: &default
  policy: MlpPolicy
  n_timesteps: 200000
  n_envs: 16
  train_freq: 4
  gradient_steps: 2
  batch_size: 256
  learning_rate: lin_0.001_0.00001
  ent_coef: 0.001
  termination_margin: 0.007
  balance_rate: 0.002
  diversity_coef: 0.02
  diversity_target: 0.1
  normalize: true

CartPole-v1:
  <<: *default

SB3Ext/FourRooms-v0:
  <<: *default
  n_timesteps: 64000
  n_options: 2
  normalize: false
