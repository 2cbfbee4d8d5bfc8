# For --algo sac: HER from pixels. Results are in docs/robotics.md.

SB3Ext/PixelReach-v0:
  policy: MultiInputPolicy
  n_timesteps: 6000
  n_envs: 4
  replay_buffer_class: HerReplayBuffer
  buffer_size: 20000
  learning_starts: 400
  batch_size: 64
  learning_rate: lin_0.002_0.0002
  gamma: 0.9
  tau: 0.05
  ent_coef: auto_0.1
  policy_kwargs:
    net_arch: [64, 64]
    features_extractor_class: sb3_ext.robotics.PixelGoalExtractor
