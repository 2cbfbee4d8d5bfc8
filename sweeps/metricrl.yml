algos: [metricrl]
envs: [InvertedPendulum-v5]
seeds: [40, 41, 42, 43, 44]
eval_freq: 32000
eval_episodes: 10
n_eval_envs: 10
save_freq: 200000
