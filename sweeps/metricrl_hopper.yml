algos: [metricrl]
envs: [Hopper-v5]
seeds: [0, 1, 2]
eval_freq: 100000
eval_episodes: 10
n_eval_envs: 10
save_freq: 400000
