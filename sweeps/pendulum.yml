algos: [hmbsac]
envs: [Pendulum-v1]
seeds: [37, 38, 39]
eval_freq: 100
eval_episodes: 20
n_eval_envs: 20
