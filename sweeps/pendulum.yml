algos: [hmbsac]
envs: [Pendulum-v1]
seeds: [60, 61, 62, 63, 64]
eval_freq: 100
eval_episodes: 20
n_eval_envs: 20
