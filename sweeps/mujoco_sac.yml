# Stock SAC beside hopper.yml, with the settings that the Zoo lists for their v4 versions.
algos: [sac]
envs: [Hopper-v5, HalfCheetah-v5]
seeds: [0, 1, 2]
n_timesteps: 33000
eval_freq: 3000
eval_episodes: 10
n_eval_envs: 10
hyperparams:
  learning_starts: 10000
