# Needs the benchmarks extra.
algos: [hmbsac]
envs: [dm_control/finger-spin-v0, dm_control/walker-walk-v0, dm_control/reacher-hard-v0]
gym_packages: [shimmy]
seeds: [43, 44, 45]
eval_freq: 7500
eval_episodes: 10
n_eval_envs: 10
