# Every entry uses the class's own defaults. The results are in docs/imitation.md.
# All but Pendulum need --hyperparams "demonstrations:'FILE'".

default:
  policy: MlpPolicy
  n_timesteps: 100000

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 20000
  demonstrations: shipped:Pendulum-v1
