# RecurrentPPO has Feudal's settings, and an LSTM of the same size as the worker's.
algos: [feudal]
envs: [SB3Ext/TMaze-v0]
seeds: [0, 1, 2]
n_timesteps: 64000
eval_freq: 16000
eval_episodes: 100
n_eval_envs: 50
save_freq: 100000
variants:
  "":
  flat:
    algos: [ppo_lstm]
    hyperparams:
      policy: MlpLstmPolicy
      policy_kwargs: {lstm_hidden_size: 64, net_arch: [64]}
      n_envs: 32
      n_steps: 32
      batch_size: 512
      n_epochs: 5
      learning_rate: lin_0.003_0.0001
      gamma: 0.98
      ent_coef: 0.01
