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

# Little noise, small steps and more cloning keep what cloning has learned.
Hopper-v5:
  <<: *default
  n_timesteps: 250000
  normalize: {norm_obs: true, norm_reward: false}
  n_envs: 8
  n_steps: 512
  n_epochs: 10
  gamma: 0.98
  learning_rate: lin_0.0002_0.00001
  gradient_penalty: 1
  discriminator_steps: 50
  cloning_steps: 50
  policy_kwargs: dict(log_std_init=-2.3, activation_fn=nn.ReLU)
