# sparse_pendulum.yml for 20 episodes, with the reward function given and half the rollouts started at random angles.
algos: [hmbsac]
envs: [SB3Ext/SparsePendulum-v0]
seeds: [0, 1, 2, 3, 4]
n_timesteps: 2000
eval_freq: 100
eval_episodes: 1
hyperparams:
  reward_fn: {sb3_ext.envs.sparse_pendulum.reward: {action_cost: 0.2, skip: 4}}
  start_state_fn: sb3_ext.envs.sparse_pendulum.start_states
