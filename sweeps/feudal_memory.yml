# The POPGym task needs the benchmarks extra.
algos: [feudal]
seeds: [50, 51, 52, 53, 54]
eval_episodes: 50
n_eval_envs: 25
save_freq: 600000
variants:
  short:
    envs: [SB3Ext/TMaze-v0]
    eval_freq: 64000
  door:
    envs: [MiniGrid-DoorKey-5x5-v0]
    gym_packages: [minigrid]
    seeds: [50, 51, 52]
    eval_freq: 102400
  first:
    envs: [popgym-RepeatFirstEasy-v0]
    gym_packages: [popgym]
    n_timesteps: 500000
    eval_freq: 250000
