# Sparse rewards with a learned reward, and with rollouts from visited states only.
algos: [hmbsac]
seeds: [0, 1, 2]
variants:
  unaided:
    envs: [SB3Ext/SparsePendulum-v0]
    eval_freq: 100
    eval_episodes: 1
    hyperparams: {reward_fn: null, start_state_fn: null, rollout_length: 20, n_rollouts: 300}
  "":
    envs: [MountainCarContinuous-v0]
    eval_freq: 250
    eval_episodes: 5
    n_eval_envs: 5
