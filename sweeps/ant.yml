algos: [hmbsac]
envs: [Ant-v5]
seeds: [80]
eval_freq: 11000
eval_episodes: 10
n_eval_envs: 10
