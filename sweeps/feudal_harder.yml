# RecurrentPPO has Feudal's settings, and an LSTM of the same size as the worker's.
seeds: [0, 1, 2]
eval_episodes: 50
n_eval_envs: 25
save_freq: 300000
hyperparams: {n_envs: 16, n_epochs: 5, gamma: 0.99, ent_coef: 0.01}
variants:
  length=40: &long
    algos: [feudal]
    envs: [SB3Ext/TMaze-v0]
    env_kwargs: {length: 40}
    n_timesteps: 245760
    eval_freq: 30720
    hyperparams:
      <<: &long_rollouts {n_steps: 128, batch_size: 512, learning_rate: lin_0.002_0.0005}
      horizon: 50
      intrinsic_coef: 0.02
  flat_length=40:
    <<: *long
    algos: [ppo_lstm]
    hyperparams:
      <<: [*long_rollouts, &flat {policy: MlpLstmPolicy, policy_kwargs: {lstm_hidden_size: 64, net_arch: [64]}}]
  "": &door
    algos: [feudal]
    envs: [MiniGrid-DoorKey-5x5-v0]
    n_timesteps: 81920
    eval_freq: 20480
    eval_episodes: 25
  flat:
    <<: *door
    algos: [ppo_lstm]
    hyperparams:
      <<: *flat
      n_steps: 32
      batch_size: 256
      learning_rate: 0.001
      env_wrapper: [minigrid.wrappers.ImgObsWrapper, gymnasium.wrappers.FlattenObservation]
