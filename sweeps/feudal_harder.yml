# RecurrentPPO has Feudal's settings, and an LSTM of the same size as the worker's.
seeds: [0, 1, 2]
n_timesteps: 102400
eval_freq: 25600
eval_episodes: 50
n_eval_envs: 25
save_freq: 200000
hyperparams: {batch_size: 512, n_epochs: 5, learning_rate: lin_0.003_0.0001, gamma: 0.99, ent_coef: 0.01}
variants:
  length=40: &long
    n_timesteps: 76800
    algos: [feudal]
    envs: [SB3Ext/TMaze-v0]
    env_kwargs: {length: 40}
    hyperparams: {n_envs: 16, n_steps: 64}
  flat_length=40:
    <<: *long
    algos: [ppo_lstm]
    hyperparams: &flat {policy: MlpLstmPolicy, policy_kwargs: {lstm_hidden_size: 64, net_arch: [64]}, n_envs: 16, n_steps: 64}
  "": &door
    algos: [feudal]
    envs: [MiniGrid-DoorKey-5x5-v0]
    eval_episodes: 25
  flat:
    <<: *door
    algos: [ppo_lstm]
    hyperparams:
      <<: *flat
      n_envs: 32
      n_steps: 32
      env_wrapper: [minigrid.wrappers.ImgObsWrapper, gymnasium.wrappers.FlattenObservation]
      normalize: true
