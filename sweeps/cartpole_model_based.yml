algos: [hmbsac]
envs: [CartPole-v1]
seeds: [37]
eval_freq: 250
eval_episodes: 10
n_eval_envs: 10
