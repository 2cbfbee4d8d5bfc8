# Entries marked "Measured" have results in docs/unreal.md.

default: &default
  policy: MlpPolicy
  n_timesteps: 100000
  n_envs: 16
  n_steps: 32
  batch_size: 128
  n_epochs: 4
  learning_rate: lin_0.001_0.0001
  ent_coef: 0.01
  normalize: true

# Measured. Needs minigrid, and --gym-packages minigrid.
MiniGrid-Empty-Random-6x6-v0: &minigrid
  <<: *default
  policy: MultiInputPolicy
  n_timesteps: 32768
  normalize: false
  gamma: 0.95
  env_wrapper:
    - minigrid.wrappers.RGBImgPartialObsWrapper: {tile_size: 6}
    - minigrid.wrappers.ImgObsWrapper
    - sb3_ext.envs.wrappers.ObserveReward
    - sb3_ext.envs.wrappers.SuccessIfRewarded
  policy_kwargs: {cell_size: 6}

# Barely tuned.
MiniGrid-DoorKey-5x5-v0:
  <<: *minigrid
  n_timesteps: 120000
  gamma: 0.98
  # Standardising would blow up the noise between rare rewards.
  normalize_advantage: false
  ent_coef: 0.001
