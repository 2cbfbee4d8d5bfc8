# "Measured" entries have results in docs/results.md. The others are starting points that are only known to build and run.

# The class's own defaults. Measured on Pendulum-v1 and InvertedPendulum-v5.
default:
  policy: MlpPolicy
  n_timesteps: 20000

# Measured. Reward and termination are learned.
Pendulum-v1: &small
  policy: MlpPolicy
  n_timesteps: 1000
  learning_starts: 100
  gamma: 0.98
  tau: 0.02
  batch_size: 128
  train_freq: 10
  gradient_steps: 200
  policy_kwargs: {net_arch: [64, 64]}
  model_kwargs: {n_members: 5, n_elites: 5, net_arch: [64, 64]}
  model_learning_rate: 0.003
  model_train_freq: 50
  model_gradient_steps: 150
  model_batch_size: 128
  rollout_freq: 20
  n_rollouts: 1000
  rollout_length: 10

SB3Ext/Point-v0:
  <<: *small
  gamma: 0.9

InvertedPendulum-v5:
  <<: *small
  n_timesteps: 8000
  learning_starts: 300
  gamma: 0.99
  tau: 0.01
  gradient_steps: 40
  model_train_freq: 250
  model_gradient_steps: 250
  rollout_freq: 100
  rollout_n_steps: 3
  termination_fn: sb3_ext.hmbsac.termination_fns.inverted_pendulum
