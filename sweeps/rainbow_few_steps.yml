# Rainbow beside acrobot_model_based.yml and lunar_lander.yml, for as many steps.
algos: [rainbow]
seeds: [25, 26, 27]
eval_episodes: 10
n_eval_envs: 10
variants:
  "": {envs: [LunarLander-v3], n_timesteps: 20000, eval_freq: 4000}
  short: {envs: [Acrobot-v1], n_timesteps: 5000, eval_freq: 1000}
