# For --algo ddpg or td3: plain HER. Results are in docs/robotics.md.

SB3Ext/ArmReach-v0: &her
  policy: MultiInputPolicy
  n_timesteps: 20000
  n_envs: 4
  replay_buffer_class: HerReplayBuffer
  buffer_size: 100000
  learning_starts: 400
  learning_rate: 0.002
  gamma: 0.95
  tau: 0.02
  noise_type: normal
  noise_std: 0.3
  normalize: {norm_obs: true, norm_reward: false}
  policy_kwargs: {net_arch: [64, 64]}

SB3Ext/MultiArmReach-v0:
  <<: *her
  n_timesteps: 60000
  n_envs: 6
  callback: [sb3_ext.robotics.SuccessLogCallback]
