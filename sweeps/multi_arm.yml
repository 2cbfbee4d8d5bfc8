algos: [ddpg]
envs: [SB3Ext/MultiArmReach-v0]
conf_file: shipped:arm_her
seeds: [0, 1, 2]
eval_freq: 6000
eval_episodes: 60
n_eval_envs: 30
