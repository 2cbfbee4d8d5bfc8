algos: [hmbsac]
envs: [SB3Ext/QuadTank-v0]
seeds: [37]
eval_freq: 1000
eval_episodes: 20
n_eval_envs: 20
