# docs/imitation.md says where the files in demos/ come from.
algos: [gail]
seeds: [50, 51, 52]
eval_freq: 100000
eval_episodes: 10
n_eval_envs: 10
save_freq: 1000000
variants:
  hopper: &hopper {envs: [Hopper-v5], hyperparams: &hopper_data {demonstrations: demos/hopper_expert.npz}}
  cheetah: &cheetah {envs: [HalfCheetah-v5], hyperparams: &cheetah_data {demonstrations: demos/half_cheetah_expert.npz}}
  # Evaluated on its first step, before any update but cloning's.
  hopper_clone: {<<: [&first {n_timesteps: 16, eval_freq: 16}, *hopper], hyperparams: {<<: [&short {n_steps: 1, batch_size: 16}, *hopper_data]}}
  cheetah_clone: {<<: [*first, *cheetah], hyperparams: {<<: [*short, *cheetah_data]}}
