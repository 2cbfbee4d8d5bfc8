algos: [hmbsac]
envs: [HalfCheetah-v5]
seeds: [70, 71, 72]
eval_freq: 5500
eval_episodes: 20
n_eval_envs: 20
