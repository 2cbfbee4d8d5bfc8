# Entries marked "Measured" have results in docs/gail.md. The others are untuned.
# All but Pendulum need --hyperparams "demonstrations:'FILE'".

default: &default
  policy: MlpPolicy
  n_timesteps: 300000
  n_envs: 16
  n_steps: 128
  n_epochs: 5
  learning_rate: lin_0.002_0.00005

# Measured.
Pendulum-v1:
  <<: *default
  demonstrations: shipped:Pendulum-v1
  n_timesteps: 200000
  gamma: 0.9
  gradient_penalty: 1
  discriminator_learning_rate: lin_0.003_0.0003

# Measured.
CartPole-v1:
  <<: *default
  n_timesteps: 98304

# Measured.
Acrobot-v1:
  <<: *default
  n_timesteps: 60000

# Measured, and it fails on most seeds.
Hopper-v5:
  <<: *default
  n_timesteps: 60000
  normalize: {norm_obs: true, norm_reward: false}
  gamma: 0.99
  learning_rate: lin_0.0003_0.00001
  pretrain_steps: 5000
  policy_kwargs: {log_std_init: -1.5}
