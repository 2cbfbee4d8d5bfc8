algos: [hmbsac]
envs: [Walker2d-v5]
seeds: [40]
eval_freq: 5500
eval_episodes: 20
n_eval_envs: 20
