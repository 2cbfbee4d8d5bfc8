algos: [hmbsac, mbsac]
envs: [InvertedPendulum-v5]
seeds: [0, 1, 2]
eval_freq: 1000
eval_episodes: 10
n_eval_envs: 10
variants:
  "":
  beta=1: {algos: [hmbsac], hyperparams: {beta: 1}}
