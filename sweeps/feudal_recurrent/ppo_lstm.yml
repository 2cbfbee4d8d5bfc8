default:
  policy: MlpLstmPolicy
  n_timesteps: 200000
  n_envs: 16
  n_steps: 64
  batch_size: 256
  n_epochs: 4
  learning_rate: lin_0.002
  gamma: 0.985
  ent_coef: 0.005
  normalize: {norm_obs: false, norm_reward: true}
  policy_kwargs: dict(lstm_hidden_size=64, net_arch=[64])
