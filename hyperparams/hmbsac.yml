# Entries marked "Measured" have results in docs/results.md. The others are untuned starting points.
# mbsac.yml has the same entries, without beta.

# The class's own defaults.
default:
  policy: MlpPolicy
  n_timesteps: 20000

SB3Ext/Point-v0: &small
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

# Measured. Reward and termination are learned.
Pendulum-v1:
  <<: *small
  beta: piecewise_0.3:2_0.6:0
  learning_rate: piecewise_0.7:0.001_1:0.0001
  target_entropy: 0
  n_rollouts: 500
  rollout_length: 20

# Measured. It is given the reward function, the absence of terminations, and start states at any angle.
SB3Ext/SparsePendulum-v0:
  <<: *small
  n_timesteps: 2000
  env_wrapper: [{rl_zoo3.wrappers.FrameSkip: {skip: 4}}]
  # Keep action_cost equal to the environment's.
  reward_fn: {sb3_ext.envs.sparse_pendulum.reward: {action_cost: 0.2, skip: 4}}
  termination_fn: sb3_ext.hmbsac.termination_fns.never
  start_state_fn: sb3_ext.envs.sparse_pendulum.start_states
  beta: piecewise_0.5:1_0.9:0.1
  # A temperature fitted near the data would also shrink the uncertainty far from it.
  calibrate: false
  ent_coef: 0.1
  gradient_steps: 100
  model_kwargs: {n_members: 5, n_elites: 5, net_arch: [64, 64], prior_scale: 0.5, normalize_inputs: [1, 1, 8, 1]}
  model_train_freq: 100
  model_gradient_steps: 300
  n_rollouts: 600
  rollout_n_steps: 3

# Measured. Reward and termination are learned.
MountainCarContinuous-v0:
  <<: *small
  n_timesteps: 2500
  beta: 1
  env_wrapper: [{rl_zoo3.wrappers.FrameSkip: {skip: 4}}]
  normalize: {norm_obs: true, norm_reward: false}
  calibrate: false
  gamma: 0.99
  ent_coef: 0.1
  learning_starts: 250
  gradient_steps: 80
  model_kwargs: {n_members: 5, n_elites: 5, net_arch: [64, 64], prior_scale: 1}
  model_train_freq: 125
  model_gradient_steps: 300
  n_rollouts: 600
  rollout_n_steps: 3

# Measured.
InvertedPendulum-v5:
  <<: *small
  n_timesteps: 8000
  termination_fn: sb3_ext.hmbsac.termination_fns.inverted_pendulum
  beta: 0.3
  learning_starts: 300
  gamma: 0.99
  tau: 0.01
  gradient_steps: 40
  model_train_freq: 250
  model_gradient_steps: 250
  rollout_freq: 100
  rollout_n_steps: 3

Reacher-v5: &mujoco
  policy: MlpPolicy
  n_timesteps: 10000
  gamma: 0.95
  normalize: {norm_obs: true, norm_reward: false}
  termination_fn: sb3_ext.hmbsac.termination_fns.never
  beta: 0.1
  learning_starts: 1000
  tau: 0.01
  batch_size: 128
  train_freq: 10
  gradient_steps: 50
  policy_kwargs: {net_arch: [128, 128]}
  model_kwargs: {n_members: 4, n_elites: 4, net_arch: [128, 128, 128], prior_scale: 0}
  model_learning_rate: 0.002
  model_train_freq: 250
  model_gradient_steps: 250
  model_batch_size: 128
  rollout_freq: 50
  n_rollouts: 3000
  rollout_length: 2

# Measured.
HalfCheetah-v5:
  <<: *mujoco
  n_timesteps: 33000
  # At 0.95 it often flips over. At 0.99, and after a shorter warm-up, it tends to settle on a slow gait.
  gamma: 0.98
  learning_starts: 3000
  beta: 0.02
  target_entropy: -3
  learning_rate: piecewise_0.5:0.001_1:0.0001
  batch_size: 256
  gradient_steps: 70
  model_batch_size: 256
  model_gradient_steps: 200
  n_rollouts: 5000

# Measured.
Hopper-v5:
  <<: *mujoco
  n_timesteps: 33000
  termination_fn: sb3_ext.hmbsac.termination_fns.hopper
  # At 0.99, one lunge forward is worth more than standing up for good, and the agent settles for it.
  gamma: 0.998
  target_entropy: -1
  learning_rate: piecewise_0.5:0.001_1:0.0002
  gradient_steps: 40
  model_gradient_steps: 300
  calibrate: false
  sampling: ts1
  aleatoric_noise: true
  rollout_freq: 125
  n_rollouts: 1000
  rollout_length: 25
  rollout_n_steps: 10

Swimmer-v5:
  <<: *mujoco
  n_timesteps: 33000
  gamma: 0.999
  rollout_length: 10
  n_rollouts: 1000
  rollout_n_steps: 5
