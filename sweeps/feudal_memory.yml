algos: [feudal]
envs: [SB3Ext/TMaze-v0]
seeds: [30, 31, 32, 33, 34]
eval_freq: 32000
eval_episodes: 50
n_eval_envs: 25
save_freq: 400000
variants:
  short:
  long:
    env_kwargs: {length: 40}
    n_timesteps: 192000
    eval_freq: 64000
    hyperparams: {horizon: 50}
  "":
    envs: [MiniGrid-DoorKey-5x5-v0]
    gym_packages: [minigrid]
    eval_freq: 51200
