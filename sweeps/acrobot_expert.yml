# The expert of gail_acrobot.yml.
algos: [ppo]
envs: [Acrobot-v1]
seeds: [0]
n_timesteps: 200000
eval_freq: 50000
eval_episodes: 20
n_eval_envs: 20
