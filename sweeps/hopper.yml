algos: [hmbsac]
envs: [Hopper-v5]
seeds: [43, 44, 45]
eval_freq: 3000
eval_episodes: 10
n_eval_envs: 10
