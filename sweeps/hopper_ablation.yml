algos: [hmbsac]
envs: [Hopper-v5]
seeds: [0]
eval_freq: 3000
eval_episodes: 10
n_eval_envs: 10
variants:
  no_gradients: {hyperparams: {gradient_horizon: 0}}
