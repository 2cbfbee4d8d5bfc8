# An entry differs from the default only in what describes its task: the length, the discount and normalisation.
# The results are in docs/options.md.

default: &default
  policy: MlpPolicy
  n_timesteps: 200000
  n_envs: 16
  n_steps: 64
  batch_size: 256
  n_epochs: 5
  learning_rate: lin_0.002_0.0002
  gamma: 0.985
  option_ent_coef: 0
  usage_ent_coef: 0.5
  diversity_coef: 0.2
  diversity_target: 0.15
  normalize: true

CartPole-v1:
  <<: *default

Pendulum-v1:
  <<: *default

SB3Ext/FourRooms-v0:
  <<: *default
  n_timesteps: 64000
  gamma: 0.99
  normalize: false
