algos: [hmbsac]
envs: [InvertedPendulum-v5]
seeds: [0]
eval_freq: 1000
eval_episodes: 10
n_eval_envs: 10
