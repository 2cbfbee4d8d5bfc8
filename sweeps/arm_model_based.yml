algos: [hmbsac]
envs: [SB3Ext/ArmReach-v0]
seeds: [43, 44, 45]
n_timesteps: 1500
eval_freq: 250
eval_episodes: 50
n_eval_envs: 25
hyperparams: {torch_compile: true}
