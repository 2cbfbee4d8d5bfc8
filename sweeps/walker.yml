algos: [hmbsac]
envs: [Walker2d-v5]
seeds: [11, 25, 26]
eval_freq: 3000
eval_episodes: 10
n_eval_envs: 10
