# Needs the benchmarks extra.
algos: [hmbsac]
envs: [LunarLanderContinuous-v3]
seeds: [43, 44, 45]
eval_freq: 7500
eval_episodes: 20
n_eval_envs: 20
