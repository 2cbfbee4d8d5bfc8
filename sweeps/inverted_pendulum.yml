algos: [hmbsac]
envs: [InvertedPendulum-v5]
seeds: [60, 61, 62, 63, 64]
eval_freq: 500
eval_episodes: 5
n_eval_envs: 5
