algos: [hmbsac]
envs: [SB3Ext/ArmReach-v0]
seeds: [37]
n_timesteps: 3000
eval_freq: 500
eval_episodes: 50
n_eval_envs: 25
