# Every entry has the class's defaults. It adds only what describes its task: the length, the discount and wrappers.
# The results are in docs/feudal.md.

default: &default
  policy: MlpPolicy
  n_timesteps: 200000
  n_envs: 16

CartPole-v1:
  <<: *default

SB3Ext/TMaze-v0:
  <<: *default
  n_timesteps: 64000
  gamma: 0.99
  # The cells of the corridor look alike. At a lower discount, the first steps would always seem worse than expected.
  manager_gamma: 0.999

# It needs the minigrid package.
MiniGrid-DoorKey-5x5-v0:
  <<: *default
  n_timesteps: 102400
  gamma: 0.99
  env_wrapper: [minigrid.wrappers.ImgObsWrapper, gymnasium.wrappers.FlattenObservation]
