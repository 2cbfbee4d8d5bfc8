# Every variant has the same networks and learning rates.
algos: [ddpg]
envs: [MountainCarContinuous-v0]
conf_file: shipped:parameter_noise
seeds: [0, 1, 2, 3, 4]
eval_freq: 20000
eval_episodes: 10
n_eval_envs: 10
save_freq: 100000
variants:
  no_noise: {hyperparams: {noise_type: none}}
  gaussian: {hyperparams: {noise_type: normal_0.5}}
  ornstein_uhlenbeck: {hyperparams: {noise_type: ou_0.5}}
  parameter: {hyperparams: {noise_type: adaptive-param_0.5}}
