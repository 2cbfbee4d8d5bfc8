algos: [hmbsac]
envs: [Walker2d-v5]
seeds: [40, 41, 42]
eval_freq: 5500
eval_episodes: 20
n_eval_envs: 20
