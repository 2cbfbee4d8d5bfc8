algos: [hmbsac]
envs: [Pendulum-v1]
seeds: [34, 35, 36]
eval_freq: 100
eval_episodes: 20
n_eval_envs: 20
