# sb3-contrib's CrossQ beside hopper.yml, with a short warm-up. Its default critics, of 1,024 units, take over half an hour a run.
algos: [crossq]
envs: [Hopper-v5]
seeds: [28]
n_timesteps: 33000
eval_freq: 3000
eval_episodes: 10
n_eval_envs: 10
hyperparams:
  learning_starts: 1568
