algos: [option_critic, option_ppo]
envs: [SB3Ext/FourRooms-v0]
seeds: [10, 11, 12, 13, 14]
eval_freq: 64000
eval_episodes: 100
n_eval_envs: 20
save_freq: 100000
variants:
  "":
  no_diversity: {seeds: [10, 11], hyperparams: {diversity_coef: 0}}
  no_margin: {algos: [option_critic], seeds: [10, 11], hyperparams: {termination_margin: 0}}
