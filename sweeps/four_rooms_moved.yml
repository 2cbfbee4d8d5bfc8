# After 64,000 steps the goal moves into the lower right room. Each flat agent has its counterpart's settings.
envs: [SB3Ext/FourRooms-v0]
seeds: [0, 1, 2]
n_timesteps: 160000
eval_freq: 8000
eval_episodes: 20
n_eval_envs: 20
save_freq: 200000
hyperparams:
  callback: [{sb3_ext.experiments.callbacks.ChangeEnvCallback: {step: 64000, method: move_goal, kwargs: {goal: [10, 10]}}}]
  n_envs: 16
  batch_size: 256
  learning_rate: 0.001
variants:
  on_policy:
    algos: [ppo]
    hyperparams: &on_policy {n_steps: 64, n_epochs: 5, ent_coef: 0.01}
  "":
    algos: [option_ppo]
    hyperparams: *on_policy
  off_policy:
    algos: [dqn]
    hyperparams: &off_policy
      buffer_size: 10000
      learning_starts: 500
      train_freq: 4
      target_update_interval: 200
      exploration_fraction: 0.08
      exploration_final_eps: 0.1
  same_schedules:
    algos: [option_critic]
    # They take as many steps as in a run of the shipped length.
    hyperparams: {<<: *off_policy, diversity_coef: lin_0.02_0.01_0.2}
