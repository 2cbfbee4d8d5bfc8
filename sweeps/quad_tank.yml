algos: [hmbsac]
envs: [SB3Ext/QuadTank-v0]
seeds: [10, 11, 12]
eval_freq: 500
eval_episodes: 100
n_eval_envs: 20
