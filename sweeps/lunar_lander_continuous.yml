algos: [hmbsac]
envs: [LunarLanderContinuous-v3]
seeds: [25, 26]
eval_freq: 5000
eval_episodes: 10
n_eval_envs: 10
