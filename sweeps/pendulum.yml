algos: [hmbsac]
envs: [Pendulum-v1]
seeds: [31, 32, 33]
eval_freq: 100
eval_episodes: 20
n_eval_envs: 20
