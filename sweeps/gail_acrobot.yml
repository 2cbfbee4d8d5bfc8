# docs/gail.md says where the files in demos/ come from. There is no cloning, so the learned reward does all the work.
algos: [gail]
envs: [Acrobot-v1]
seeds: [50, 51, 52]
eval_freq: 60000
eval_episodes: 20
n_eval_envs: 20
save_freq: 100000
hyperparams: {demonstrations: demos/acrobot.npz, pretrain_steps: 0, cloning_coef: 0}
variants:
  absorbing:
  not_absorbing: {hyperparams: {absorbing_states: false}}
