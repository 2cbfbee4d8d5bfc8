algos: [hmbsac]
envs: [Walker2d-v5]
seeds: [80, 81, 82]
eval_freq: 5500
eval_episodes: 20
n_eval_envs: 20
