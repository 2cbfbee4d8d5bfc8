# Needs the benchmarks extra.
algos: [hmbsac]
envs: [dm_control/finger-spin-v0]
gym_packages: [shimmy]
seeds: [12, 26, 27]
eval_freq: 3000
eval_episodes: 5
n_eval_envs: 5
