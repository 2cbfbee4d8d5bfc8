algos: [metricrl]
envs: [InvertedDoublePendulum-v5]
seeds: [45, 46, 47, 48, 49]
n_timesteps: 500000
eval_freq: 502400
eval_episodes: 20
n_eval_envs: 20
save_freq: 1000000
