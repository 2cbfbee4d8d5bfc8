envs: [SB3Ext/ArmReach-v0]
conf_file: shipped:arm_tracking
seeds: [0, 1, 2]
eval_freq: 8000
eval_episodes: 100
n_eval_envs: 25
variants:
  "": {algos: [ppo_lstm]}
  untrained: {algos: [ppo_lstm], n_timesteps: 800, eval_freq: 800}
  feed-forward:
    algos: [ppo]
    hyperparams: {policy: MlpPolicy, policy_kwargs: {net_arch: [64, 64], log_std_init: -1}}
