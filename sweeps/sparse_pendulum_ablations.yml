# Beside sparse_pendulum.yml.
algos: [hmbsac]
envs: [SB3Ext/SparsePendulum-v0]
seeds: [31, 32, 33]
eval_freq: 200
eval_episodes: 1
variants:
  no_novelty: {hyperparams: {novelty_coef: 0}}
  no_focus: {hyperparams: {start_focus: 0}}
  no_trials: {hyperparams: {real_trials: false}}
