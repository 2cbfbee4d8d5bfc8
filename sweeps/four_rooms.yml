algos: [option_critic, option_ppo]
envs: [SB3Ext/FourRooms-v0]
seeds: [0, 1, 2]
eval_freq: 32000
eval_episodes: 100
n_eval_envs: 20
save_freq: 100000
variants:
  "":
  no_margin: {algos: [option_critic], hyperparams: {termination_margin: 0}}
  no_balance: {algos: [option_critic], hyperparams: {balance_rate: 0}}
