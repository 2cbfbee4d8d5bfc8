# Entries marked "Measured" have results in docs/feudal.md.

default: &default
  policy: MlpPolicy
  n_timesteps: 200000
  n_envs: 32
  n_steps: 32
  batch_size: 512
  n_epochs: 5
  learning_rate: lin_0.003_0.0001
  normalize: true

# Measured.
CartPole-v1:
  <<: *default
  n_timesteps: 102400
  # A change of the goals moves the worker's policy outside its own clipping, so small steps keep it steady.
  learning_rate: lin_0.001
  clip_range: lin_0.2_0.02
  gamma: 0.99
  intrinsic_coef: 0.02

# Measured.
SB3Ext/TMaze-v0:
  <<: *default
  n_timesteps: 64000
  normalize: false
  ent_coef: 0.01

# Measured. It needs the minigrid package.
MiniGrid-DoorKey-5x5-v0:
  <<: *default
  n_timesteps: 81920
  n_envs: 16
  batch_size: 256
  learning_rate: 0.001
  normalize: false
  gamma: 0.99
  env_wrapper: [minigrid.wrappers.ImgObsWrapper, gymnasium.wrappers.FlattenObservation]
  ent_coef: 0.01
  # Or following the goals would drown the rare reward.
  intrinsic_coef: 0.002
