# docs/gail.md says where the files in demos/ come from.
algos: [gail]
envs: [CartPole-v1]
seeds: [50, 51, 52]
eval_freq: 49152
eval_episodes: 20
n_eval_envs: 20
save_freq: 100000
hyperparams: {demonstrations: demos/imitation/cartpole.npz}
variants:
  "":
  reward_alone: {hyperparams: {pretrain_steps: 0, cloning_coef: 0}}
  # Evaluated on its first step, before any update but cloning's.
  cloning_alone: {n_timesteps: 16, eval_freq: 16, hyperparams: {n_steps: 1, batch_size: 16}}
