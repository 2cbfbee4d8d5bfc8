algos: [hmbsac]
envs: [SB3Ext/QuadTank-v0]
seeds: [0, 1, 2, 3, 4]
eval_freq: 500
eval_episodes: 100
n_eval_envs: 20
