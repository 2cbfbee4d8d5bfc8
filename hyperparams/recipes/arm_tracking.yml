# For --algo ppo_lstm. Results are in docs/robotics.md.

SB3Ext/ArmReach-v0:
  policy: MlpLstmPolicy
  n_timesteps: 40000
  env_wrapper:
    - sb3_ext.robotics.ExpertTracking:
        experts: [sb3_ext.envs.arm_kinematics.toward_goal, sb3_ext.envs.arm_kinematics.around_goal]
  n_envs: 16
  n_steps: 50
  batch_size: 200
  n_epochs: 5
  learning_rate: lin_0.003
  gamma: 0.5
  normalize: true
  policy_kwargs: {net_arch: [64], lstm_hidden_size: 64, shared_lstm: true, enable_critic_lstm: false, log_std_init: -1}
