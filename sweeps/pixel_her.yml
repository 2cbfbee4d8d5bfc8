algos: [sac]
envs: [SB3Ext/PixelReach-v0]
conf_file: shipped:pixel_her
seeds: [3, 4, 5]
eval_freq: 2000
eval_episodes: 50
n_eval_envs: 25
variants:
  future:
  random: {hyperparams: {replay_buffer_kwargs: {goal_selection_strategy: random}}}
  no_her: {hyperparams: {replay_buffer_class: null}}
