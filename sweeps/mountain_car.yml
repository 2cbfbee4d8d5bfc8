algos: [hmbsac]
envs: [MountainCarContinuous-v0]
seeds: [37]
eval_freq: 500
eval_episodes: 10
n_eval_envs: 10
