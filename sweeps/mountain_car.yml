algos: [hmbsac]
envs: [MountainCarContinuous-v0]
seeds: [0, 1, 2]
eval_freq: 250
eval_episodes: 5
n_eval_envs: 5
