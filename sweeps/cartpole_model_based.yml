algos: [hmbsac]
envs: [CartPole-v1]
seeds: [22, 23, 24]
eval_freq: 250
eval_episodes: 10
n_eval_envs: 10
