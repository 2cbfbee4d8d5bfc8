algos: [metricrl]
envs: [Pendulum-v1]
seeds: [10, 11, 12]
eval_freq: 40000
eval_episodes: 50
n_eval_envs: 50
save_freq: 500000
