# The class's own defaults, and what describes the task. A task that never settles needs a horizon, and a plant its
# exogenous columns and its limits. The results are in docs/mpc.md.

default:
  policy: MlpPolicy
  n_timesteps: 2000

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 1000
  horizon: 40

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 1000
  horizon: 24
