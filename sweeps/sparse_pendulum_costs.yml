# sparse_pendulum.yml with cheaper actions.
algos: [hmbsac, mbsac]
envs: [SB3Ext/SparsePendulum-v0]
seeds: [0, 1, 2]
eval_freq: 100
eval_episodes: 1
variants:
  cost=0:
    env_kwargs: {action_cost: 0}
    hyperparams: {reward_fn: {sb3_ext.envs.sparse_pendulum.reward: {action_cost: 0, skip: 4}}}
  cost=0.1:
    env_kwargs: {action_cost: 0.1}
    hyperparams: {reward_fn: {sb3_ext.envs.sparse_pendulum.reward: {action_cost: 0.1, skip: 4}}}
