# 40 episodes of 100 actions, each held for 4 steps. The task and the policy are deterministic, so one episode evaluates.
algos: [hmbsac, mbsac]
envs: [SB3Ext/SparsePendulum-v0]
seeds: [0, 1, 2, 3, 4]
eval_freq: 200
eval_episodes: 1
