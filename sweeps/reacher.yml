algos: [hmbsac]
envs: [Reacher-v5]
seeds: [50]
eval_freq: 2000
eval_episodes: 100
n_eval_envs: 20
