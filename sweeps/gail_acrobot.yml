# docs/gail.md says where the files in demos/ come from. There is no pretraining, so the learned reward does all the work.
algos: [gail]
envs: [Acrobot-v1]
seeds: [0, 1, 2]
eval_freq: 20000
eval_episodes: 20
n_eval_envs: 20
save_freq: 100000
hyperparams: {demonstrations: demos/acrobot.npz, pretrain_steps: 0}
variants:
  absorbing:
  not_absorbing: {hyperparams: {absorbing_states: false}}
  positive_absorbing: {hyperparams: {reward_form: positive}}
  positive_not_absorbing: {hyperparams: {reward_form: positive, absorbing_states: false}}
