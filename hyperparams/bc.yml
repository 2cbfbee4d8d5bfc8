# n_timesteps is the most gradient steps: training ends once the held-out episodes show no more progress.
# All but Pendulum need --hyperparams "demonstrations:'FILE'". The results are in docs/imitation.md.

default:
  policy: MlpPolicy
  n_timesteps: 50000

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 50000
  demonstrations: shipped:Pendulum-v1
