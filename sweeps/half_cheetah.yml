algos: [hmbsac]
envs: [HalfCheetah-v5]
seeds: [30, 31]
eval_freq: 5500
eval_episodes: 20
n_eval_envs: 20
