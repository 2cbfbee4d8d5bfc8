algos: [hmbsac]
envs: [SB3Ext/QuadTank-v0]
seeds: [5, 6, 7, 8, 9]
eval_freq: 500
eval_episodes: 100
n_eval_envs: 20
