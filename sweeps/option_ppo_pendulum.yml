algos: [option_ppo]
envs: [Pendulum-v1]
seeds: [0, 1, 2]
eval_freq: 40000
eval_episodes: 50
n_eval_envs: 50
save_freq: 100000
