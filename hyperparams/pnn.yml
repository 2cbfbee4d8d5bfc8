# Entries marked "Measured" have results in docs/pnn.md. n_timesteps is for one task.

default: &default
  policy: MlpPolicy
  n_timesteps: 50000
  n_envs: 4
  train_freq: 1
  gradient_steps: 2
  learning_rate: lin_0.002_0.00002
  target_update_interval: 100
  n_steps: 5

# Measured, by scripts/cartpole_sequence.py.
CartPole-v1:
  <<: *default
  n_timesteps: 40000
  exploration_fraction: 0.04
  # Long returns are not corrected for the policy's change, so the buffer keeps only recent steps.
  n_steps: 20
  buffer_size: 5000
  # It changes nothing but the bounds, which all tasks must share.
  env_wrapper: [{sb3_ext.envs.wrappers.ReverseObservation: {reverse: false}}]
