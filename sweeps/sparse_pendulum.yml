# 40 episodes of 100 actions, each held for 4 steps. The task and the policy are deterministic, so one episode evaluates.
algos: [hmbsac]
envs: [SB3Ext/SparsePendulum-v0]
seeds: [37, 38, 39]
eval_freq: 200
eval_episodes: 1
