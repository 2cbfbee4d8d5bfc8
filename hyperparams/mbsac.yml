# Every entry uses the class's own defaults, and adds only what describes the task: its length, its horizon, how long an
# action is held and when an episode ends. hmbsac.yml has the same entries. The results are in docs/hmbsac.md.

default:
  policy: MlpPolicy
  n_timesteps: 20000

SB3Ext/Point-v0:
  policy: MlpPolicy
  n_timesteps: 1000

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 1000

SB3Ext/QuadTank-v0:
  policy: MlpPolicy
  n_timesteps: 3000

SB3Ext/SparsePendulum-v0:
  policy: MlpPolicy
  n_timesteps: 4000
  env_wrapper: [{rl_zoo3.wrappers.FrameSkip: {skip: 4}}]

MountainCarContinuous-v0:
  policy: MlpPolicy
  n_timesteps: 2500
  env_wrapper: [{rl_zoo3.wrappers.FrameSkip: {skip: 4}}]

InvertedPendulum-v5:
  policy: MlpPolicy
  n_timesteps: 8000

Reacher-v5:
  policy: MlpPolicy
  n_timesteps: 10000
  gamma: 0.95
  termination_fn: sb3_ext.hmbsac.termination_fns.never

HalfCheetah-v5:
  policy: MlpPolicy
  n_timesteps: 33000
  termination_fn: sb3_ext.hmbsac.termination_fns.never

Swimmer-v5:
  policy: MlpPolicy
  n_timesteps: 33000
  gamma: 0.999
  termination_fn: sb3_ext.hmbsac.termination_fns.never

Hopper-v5:
  policy: MlpPolicy
  n_timesteps: 33000
  # At 0.99, one lunge forward is worth more than staying up for good.
  gamma: 0.995
  termination_fn: sb3_ext.hmbsac.termination_fns.hopper

Walker2d-v5:
  policy: MlpPolicy
  n_timesteps: 33000
  gamma: 0.995
  termination_fn: sb3_ext.hmbsac.termination_fns.walker2d

Ant-v5:
  policy: MlpPolicy
  n_timesteps: 33000
  termination_fn: sb3_ext.hmbsac.termination_fns.ant
