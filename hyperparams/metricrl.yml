# Entries marked "Measured" have results in docs/metricrl.md. The others are untuned.

default: &default
  policy: MlpPolicy
  n_timesteps: 320000
  n_envs: 16
  n_steps: 200
  batch_size: 640
  normalize: true

# Measured.
Pendulum-v1:
  <<: *default
  n_timesteps: 480000
  temperature: 3
  # At a constant bound, the return swings by some 100 to the end.
  max_kl: piecewise_0.3:0.03_1:0.001

# Measured.
InvertedPendulum-v5: &balance
  <<: *default
  n_timesteps: 160000
  n_steps: 100
  batch_size: 400
  gamma: 0.98
  max_kl: 0.06
  # An untrained agent falls at once, so its first rollout says little about the scales.
  distance_scale: [1, 0.2, 1, 1]
  policy_kwargs: {log_std_init: -0.5}

# Measured.
Hopper-v5:
  <<: *balance
  n_timesteps: 400000
  n_experts: 20
  n_steps: 200
  batch_size: 640
  gamma: 0.99
  distance_scale: [0.5, 0.3, 0.8, 0.8, 1.5, 4, 4, 6, 8, 8, 12]
