# docs/gail.md says where the files in demos/ come from.
algos: [gail]
envs: [Pendulum-v1]
seeds: [50, 51, 52]
eval_freq: 40000
eval_episodes: 50
n_eval_envs: 50
save_freq: 300000
hyperparams: {demonstrations: demos/imitation/pendulum.npz}
variants:
  "":
  reward_alone: {hyperparams: {pretrain_steps: 0, cloning_coef: 0}}
  # Evaluated on its first step, before any update but cloning's.
  cloning_alone: &cloning {n_timesteps: 16, eval_freq: 16, hyperparams: &short {n_steps: 1, batch_size: 16}}
  one_episode: {seeds: [50, 51, 52, 53, 54], hyperparams: &one {demonstrations: demos/pendulum_one_episode.npz}}
  one_episode_cloning_alone: {<<: *cloning, hyperparams: {<<: [*short, *one]}}
