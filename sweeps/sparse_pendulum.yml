# 40 episodes of 100 actions, each held for 4 steps. The task and the policy are deterministic, so one episode evaluates.
algos: [hmbsac]
envs: [SB3Ext/SparsePendulum-v0]
seeds: [60, 61, 62, 63, 64]
eval_freq: 200
eval_episodes: 1
variants:
  "":
  plain: {algos: [mbsac], seeds: [60, 61, 62]}
  given:
    n_timesteps: 2000
    hyperparams:
      reward_fn: {sb3_ext.envs.sparse_pendulum.reward: {action_cost: 0.2, skip: 4}}
      termination_fn: sb3_ext.hmbsac.termination_fns.never
      start_state_fn: sb3_ext.envs.sparse_pendulum.start_states
