# Every entry has the class's defaults. It adds only what describes its task: the length, the discount and wrappers.
# The results are in docs/gail.md. All but Pendulum need --hyperparams "demonstrations:'FILE'".

default: &default
  policy: MlpPolicy
  n_timesteps: 1000000
  n_envs: 16

Pendulum-v1:
  <<: *default
  demonstrations: shipped:Pendulum-v1
  n_timesteps: 200000

CartPole-v1:
  <<: *default
  n_timesteps: 98304

Acrobot-v1:
  <<: *default
  n_timesteps: 60000
