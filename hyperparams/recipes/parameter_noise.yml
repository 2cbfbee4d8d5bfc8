# For --algo ddpg or td3, under sb3-ext train. Results are in docs/exploration.md.

MountainCarContinuous-v0:
  policy: sb3_ext.exploration.LayerNormTD3Policy
  n_timesteps: 20000
  noise_type: adaptive-param_0.5
  actor_learning_rate: 0.0003
  critic_learning_rate: 0.002
  buffer_size: 20000
  learning_starts: 1000
  train_freq: 16
  gradient_steps: 4
  n_steps: 8
  tau: 0.02
  normalize: {norm_obs: true, norm_reward: false}
  policy_kwargs: {net_arch: [64, 64]}
