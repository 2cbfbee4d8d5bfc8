algos: [metricrl]
envs: [Hopper-v5]
seeds: [40, 41, 42]
eval_freq: 200000
eval_episodes: 10
n_eval_envs: 10
save_freq: 1000000
