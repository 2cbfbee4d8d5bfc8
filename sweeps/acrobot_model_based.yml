algos: [hmbsac]
envs: [Acrobot-v1]
seeds: [31, 32, 33]
eval_freq: 1000
eval_episodes: 10
n_eval_envs: 10
