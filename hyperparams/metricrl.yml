# Every entry has the class's defaults. It adds only what describes its task: the length, the discount and wrappers.
# The results are in docs/metricrl.md.

default: &default
  policy: MlpPolicy
  n_timesteps: 1000000
  n_envs: 16

Pendulum-v1:
  <<: *default
  n_timesteps: 200000
  gamma: 0.95

InvertedPendulum-v5:
  <<: *default
  n_timesteps: 160000
