algos: [option_critic, option_ppo, feudal]
envs: [CartPole-v1]
seeds: [0, 1, 2]
eval_freq: 25600
eval_episodes: 20
n_eval_envs: 20
save_freq: 100000
