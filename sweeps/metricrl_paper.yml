# The paper's settings. Its 3,008 steps an iteration come from 8 environments here.
algos: [metricrl]
envs: [Pendulum-v1]
seeds: [0, 1, 2]
n_timesteps: 601600
eval_freq: 75000
eval_episodes: 50
n_eval_envs: 50
save_freq: 100000
variants:
  paper:
    hyperparams:
      n_envs: 8
      n_steps: 376
      normalize: false
      n_experts: 10
      temperature: 1
      distance_scale: 1
      max_kl: 0.015
      entropy_decay: 0.0075
      n_proposals: 2000
      weight_learning_rate: 0.01
      action_learning_rate: 0.01
      std_learning_rate: 0.001
      learning_rate: 0.0003
      batch_size: 64
      n_epochs: 20
      critic_epochs: 10
      gamma: 0.99
      gae_lambda: 0.95
