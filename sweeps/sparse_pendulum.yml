# 20 episodes of 100 actions, each held for 4 steps. The task and the policy are deterministic, so one episode evaluates.
algos: [hmbsac, mbsac, sac]
envs: [SB3Ext/SparsePendulum-v0]
seeds: [0, 1, 2, 3, 4]
n_timesteps: 2000
eval_freq: 100
eval_episodes: 1
hyperparams:
  env_wrapper: [{rl_zoo3.wrappers.FrameSkip: {skip: 4}}]
