# Every entry has the class's defaults. It adds only what describes its task: the length, the discount and wrappers.
# The results are in docs/options.md.

default: &default
  policy: MlpPolicy
  n_timesteps: 200000
  n_envs: 16

CartPole-v1:
  <<: *default

Pendulum-v1:
  <<: *default

SB3Ext/FourRooms-v0:
  <<: *default
  n_timesteps: 64000
