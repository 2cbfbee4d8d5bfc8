# Entries marked "Measured" have results in docs/rainbow.md.

default: &default
  policy: MlpPolicy
  n_timesteps: 100000
  n_envs: 4
  train_freq: 1
  gradient_steps: 1
  learning_starts: 500
  learning_rate: lin_0.001_0.00002
  target_update_interval: 100
  policy_kwargs: {net_arch: [128, 128]}

# Measured.
CartPole-v1:
  <<: *default
  n_timesteps: 50000
  n_steps: 20

# Measured.
Acrobot-v1:
  <<: *default
  n_steps: 5
  noise_std: 0.2

# The paper's settings, with a tenth of its replay buffer. Needs ale-py and OpenCV.
atari:
  policy: CnnPolicy
  n_timesteps: 10000000
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
  frame_stack: 4
  learning_rate: 0.0000625
  buffer_size: 100000
  learning_starts: 20000
  batch_size: 32
  train_freq: 4
  target_update_interval: 8000
  v_min: -10
  v_max: 10
  policy_kwargs: {net_arch: [512], optimizer_kwargs: {eps: 0.00015}}
