# Beside hopper.yml. "untold" undoes all that the entry adds but the length.
algos: [hmbsac]
envs: [Hopper-v5]
seeds: [31]
eval_freq: 3000
eval_episodes: 10
n_eval_envs: 10
variants:
  "": {algos: [mbsac]}
  untold: {hyperparams: {gamma: 0.99, termination_fn: null}}
