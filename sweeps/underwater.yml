algos: [ppo]
envs: [SB3Ext/UnderwaterNav-v0]
conf_file: shipped:underwater
seeds: [0, 1, 2]
eval_freq: 25600
eval_episodes: 100
n_eval_envs: 20
variants:
  fixed:
  randomised: {env_kwargs: {visibility: random}}
  observed: {env_kwargs: {visibility: random, observe_visibility: true}}
