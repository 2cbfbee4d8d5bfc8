algos: [ddpg]
envs: [SB3Ext/ArmReach-v0]
conf_file: shipped:arm_her
seeds: [0, 1, 2]
eval_freq: 4000
eval_episodes: 50
n_eval_envs: 25
save_freq: 100000
variants:
  future:
  random: {hyperparams: {replay_buffer_kwargs: {goal_selection_strategy: random}}}
  two_workers: {n_workers: 2}
