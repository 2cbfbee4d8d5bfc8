# docs/gail.md says where the files in demos/ come from.
algos: [gail]
envs: [Hopper-v5]
seeds: [0, 1, 2]
eval_freq: 50000
eval_episodes: 10
n_eval_envs: 10
save_freq: 100000
hyperparams: {demonstrations: demos/hopper.npz}
variants:
  "":
  no_cloning_steps: {hyperparams: {cloning_steps: 0}}
  # Evaluated on its first step, before any update but cloning's.
  cloning_alone: {n_timesteps: 8, eval_freq: 8, hyperparams: {n_steps: 1, batch_size: 8}}
