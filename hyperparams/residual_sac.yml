# Entries marked "Measured" have results in docs/residual-sac.md.

# Give it a controller: --hyperparams "base_policy:'my_module.controller'", or a saved model's .zip file.
default:
  policy: MlpPolicy
  n_timesteps: 50000

# Measured. The base controller misreads every joint by 0.06 rad.
SB3Ext/ArmReach-v0:
  policy: MultiInputPolicy
  n_timesteps: 8000
  base_policy: {sb3_ext.envs.arm_kinematics.reach: {encoder_error: 0.06}}
  n_envs: 4
  learning_starts: 1000
  learning_rate: 0.002
  gamma: 0.9
  tau: 0.02
  buffer_size: 100000
  normalize: {norm_obs: true, norm_reward: false}
  policy_kwargs: {net_arch: [64, 64]}
