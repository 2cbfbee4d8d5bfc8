# For --algo ddpg or td3: HER with ten demonstrations, on the fixed goal. Results are in docs/robotics.md.

SB3Ext/ArmReach-v0:
  policy: MultiInputPolicy
  n_timesteps: 16000
  env_kwargs: {fixed_goal: true}
  callback: [{sb3_ext.robotics.PreloadCallback: {demonstrations: "shipped:SB3Ext-ArmReach-v0"}}]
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
