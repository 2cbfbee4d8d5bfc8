algos: [hmbsac]
envs: [MountainCarContinuous-v0, SB3Ext/QuadTank-v0, CartPole-v1, Acrobot-v1]
seeds: [43, 44, 45]
eval_freq: 500
eval_episodes: 20
n_eval_envs: 20
