# The ablation of optimism, beside sparse_pendulum.yml.
algos: [mbsac]
envs: [SB3Ext/SparsePendulum-v0]
seeds: [31, 32, 33]
eval_freq: 200
eval_episodes: 1
