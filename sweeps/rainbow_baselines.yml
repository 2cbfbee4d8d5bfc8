# The Zoo's own tuned entries.
algos: [dqn, qrdqn]
seeds: [0, 1, 2]
eval_freq: 5000
eval_episodes: 10
n_eval_envs: 10
variants:
  "": {envs: [CartPole-v1]}
  # Epsilon falls over the same 12,000 steps as in the whole run.
  first-half: {envs: [Acrobot-v1], n_timesteps: 50000, hyperparams: {exploration_fraction: 0.24}}
