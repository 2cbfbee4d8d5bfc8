algos: [ddpg]
envs: [SB3Ext/PixelReach-v0]
conf_file: shipped:pixel_her
seeds: [0, 1, 2]
eval_freq: 1000
eval_episodes: 50
n_eval_envs: 25
variants:
  future:
  random: {hyperparams: {replay_buffer_kwargs: {goal_selection_strategy: random}}}
  no_her: {hyperparams: {replay_buffer_class: null}}
