# An entry differs from the default only in what describes its task: the length, the horizon, the discounts, normalisation
# and wrappers. The results are in docs/feudal.md.

default: &default
  policy: MlpPolicy
  n_timesteps: 200000
  n_envs: 16
  n_steps: 64
  batch_size: 256
  n_epochs: 4
  learning_rate: lin_0.002_0.0002
  gamma: 0.985
  ent_coef: 0.005
  normalize: true

CartPole-v1:
  <<: *default

SB3Ext/TMaze-v0:
  <<: *default
  n_timesteps: 64000
  gamma: 0.99
  # The cells of the corridor look alike. At a lower discount, the first steps would always seem worse than expected.
  manager_gamma: 0.999
  normalize: false

# It needs the minigrid package.
MiniGrid-DoorKey-5x5-v0:
  <<: *default
  n_timesteps: 102400
  gamma: 0.99
  normalize: false
  env_wrapper: [minigrid.wrappers.ImgObsWrapper, gymnasium.wrappers.FlattenObservation]
