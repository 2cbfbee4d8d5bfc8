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
  learning_rate: 0.0005
  env_wrapper:
    - minigrid.wrappers.RGBImgPartialObsWrapper: {tile_size: 6}
    - minigrid.wrappers.ImgObsWrapper
    - sb3_ext.envs.wrappers.ObserveReward
    - sb3_ext.envs.wrappers.SuccessIfRewarded
  policy_kwargs: {cell_size: 6}

# Measured.
MiniGrid-DoorKey-5x5-v0:
  <<: *minigrid
  n_timesteps: 57344
  gamma: 0.98
  # Standardising would blow up the noise between rare rewards. Without it the actor's loss is small, so the others are too.
  normalize_advantage: false
  ent_coef: 0.001
  pixel_control_coef: 0.01
  reward_prediction_coef: 0.003
  value_replay_coef: 0.01
  # Long enough to hold on to the first few rewards.
  buffer_size: 20000
