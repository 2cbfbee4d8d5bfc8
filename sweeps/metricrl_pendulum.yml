algos: [metricrl]
envs: [Pendulum-v1]
seeds: [50, 51, 52, 53, 54]
eval_freq: 20000
eval_episodes: 50
n_eval_envs: 50
save_freq: 500000
variants:
  "":
  short: {seeds: [45, 46, 47, 48, 49], n_timesteps: 100000}
  # With the Zoo's tuned entry, which takes 100,000 steps.
  tuned: {algos: [ppo], seeds: [40, 41, 42]}
