# For hmbsac and mbsac. Every entry uses the class's own defaults, and adds only what describes the task: its length, its
# discount, and its wrappers and arguments. The results are in docs/hmbsac.md.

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
  gamma: 0.95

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

InvertedDoublePendulum-v5:
  policy: MlpPolicy
  n_timesteps: 10000

Reacher-v5:
  policy: MlpPolicy
  n_timesteps: 10000
  gamma: 0.95

HalfCheetah-v5:
  policy: MlpPolicy
  n_timesteps: 33000

Swimmer-v5:
  policy: MlpPolicy
  n_timesteps: 33000
  gamma: 0.999

Hopper-v5:
  policy: MlpPolicy
  n_timesteps: 33000
  # At 0.99, one lunge forward is worth more than staying up for good.
  gamma: 0.995

Walker2d-v5:
  policy: MlpPolicy
  n_timesteps: 33000
  gamma: 0.995

Ant-v5:
  policy: MlpPolicy
  n_timesteps: 33000
  gamma: 0.995
  env_kwargs: {include_cfrc_ext_in_observation: false}

LunarLanderContinuous-v3:
  policy: MlpPolicy
  n_timesteps: 30000

# These need the benchmarks extra, and --gym-packages shimmy.
dm_control/finger-spin-v0: &control_suite
  policy: MlpPolicy
  n_timesteps: 15000
  env_wrapper: [gymnasium.wrappers.FlattenObservation, {rl_zoo3.wrappers.FrameSkip: {skip: 2}}]

dm_control/walker-walk-v0: *control_suite

dm_control/reacher-hard-v0: *control_suite

SB3Ext/Heater-v0:
  policy: MlpPolicy
  n_timesteps: 3000
  gamma: 0.97

PendulumNoVel-v1:
  policy: MlpPolicy
  n_timesteps: 3000

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 1000

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: 5000

LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: 20000
