# 40 episodes of 100 actions, each held for 4 steps. The task and the policy are deterministic, so one episode evaluates.
algos: [hmbsac]
envs: [SB3Ext/SparsePendulum-v0]
seeds: [43, 44, 45, 46, 47, 48, 49, 50, 51, 52]
eval_freq: 200
eval_episodes: 1
