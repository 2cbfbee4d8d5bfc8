# Feudal beside RecurrentPPO, which gets the same rollouts, updates, discount and size of LSTM. It needs the benchmarks extra.
seeds: [50, 51, 52]
eval_episodes: 50
n_eval_envs: 25
save_freq: 600000
gym_packages: [popgym]
variants:
  "": &games
    algos: [feudal]
    envs: [popgym-RepeatFirstEasy-v0, popgym-RepeatPreviousEasy-v0, popgym-PositionOnlyCartPoleEasy-v0]
    n_timesteps: 80000
    eval_freq: 16000
  flat:
    <<: *games
    algos: [ppo_lstm]
    conf_file: feudal_recurrent/ppo_lstm.yml
  long: &maze
    algos: [feudal]
    envs: [SB3Ext/TMaze-v0]
    env_kwargs: {length: 40}
    n_timesteps: 192000
    eval_freq: 32000
    seeds: [60, 61, 62, 63, 64]
    hyperparams: {horizon: 50}
  flat_long:
    <<: *maze
    algos: [ppo_lstm]
    conf_file: feudal_recurrent/ppo_lstm.yml
    seeds: [50, 51, 52]
    hyperparams: {gamma: 0.99}
