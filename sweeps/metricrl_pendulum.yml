algos: [metricrl]
envs: [Pendulum-v1]
seeds: [40, 41, 42, 43, 44]
eval_freq: 80000
eval_episodes: 50
n_eval_envs: 50
save_freq: 500000
variants:
  "":
  # With the Zoo's tuned entry, which takes 100,000 steps.
  tuned: {algos: [ppo], seeds: [40, 41, 42], eval_freq: 20000}
