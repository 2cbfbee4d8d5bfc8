envs: [SB3Ext/ArmReach-v0]
seeds: [10, 11, 12]
# The first evaluation comes before the first update.
eval_freq: 1000
eval_episodes: 50
n_eval_envs: 25
variants:
  "": {algos: [residual_sac]}
  # The same settings, with no controller.
  scratch:
    algos: [sac]
    conf_file: shipped:arm_her
    n_timesteps: 8000
    hyperparams: {replay_buffer_class: null, noise_type: normal, noise_std: 0, ent_coef: auto_0.1, learning_starts: 1000, gamma: 0.9}
