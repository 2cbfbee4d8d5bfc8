algos: [metricrl]
seeds: [0, 1, 2]
save_freq: 200000
variants:
  swapping: &balance
    envs: [InvertedPendulum-v5]
    eval_freq: 32000
    eval_episodes: 10
    n_eval_envs: 10
  no_swapping: {<<: *balance, hyperparams: {swap: false}}
  fixed_centres: {<<: *balance, hyperparams: {swap: false, delete: false}}
