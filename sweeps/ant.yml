algos: [hmbsac]
envs: [Ant-v5]
seeds: [43, 44, 45]
eval_freq: 5500
eval_episodes: 10
n_eval_envs: 10
