algos: [metricrl]
envs: [InvertedPendulum-v5]
seeds: [40, 41, 42, 43, 44]
eval_freq: 32000
eval_episodes: 10
n_eval_envs: 10
save_freq: 200000
variants:
  "":
  fixed_centres: {seeds: [40, 41], hyperparams: {swap: false, delete: false}}
  unit_scales: {seeds: [40, 41], hyperparams: {distance_scale: 1}}
