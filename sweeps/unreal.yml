algos: [unreal]
envs: [MiniGrid-DoorKey-5x5-v0, MiniGrid-Empty-Random-6x6-v0]
gym_packages: [minigrid]
seeds: [10, 11, 12]
eval_freq: 4096
eval_episodes: 25
n_eval_envs: 25
save_freq: 100000
variants:
  "":
  no-auxiliary: {hyperparams: {pixel_control_coef: 0, reward_prediction_coef: 0, value_replay_coef: 0}}
