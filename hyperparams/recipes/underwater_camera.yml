# For --algo ppo: from the camera, through the depth network that comes with the package. Results are in docs/underwater.md.

SB3Ext/UnderwaterCamera-v0:
  policy: sb3_ext.robotics.DepthHistoryPolicy
  n_timesteps: 51200
  env_wrapper: [sb3_ext.robotics.PredictedDepth]
  n_envs: 16
  n_steps: 64
  batch_size: 256
  n_epochs: 4
  learning_rate: lin_0.001
  gamma: 0.95
  gae_lambda: 0.9
  normalize: true
  callback: [sb3_ext.robotics.SuccessLogCallback]
  policy_kwargs:
    net_arch: []
    log_std_init: -0.7
    features_extractor_kwargs: {features_dim: 128, image_dim: 64, filters: [16, 32, 32]}
