algos: [hmbsac]
envs: [InvertedPendulum-v5]
seeds: [30, 31]
eval_freq: 500
eval_episodes: 5
n_eval_envs: 5
