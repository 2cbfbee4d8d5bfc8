# docs/gail.md says where the files in demos/ come from.
algos: [gail]
envs: [Hopper-v5]
seeds: [10, 11, 12]
eval_freq: 50000
eval_episodes: 10
n_eval_envs: 10
save_freq: 300000
hyperparams: {demonstrations: demos/hopper_expert.npz}
