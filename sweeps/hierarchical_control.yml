# Each agent has its default entry: those for CartPole and Pendulum repeat it.
envs: [CartPole-v1, Acrobot-v1, Pendulum-v1]
seeds: [10, 11, 12, 13, 14]
eval_freq: 50000
eval_episodes: 20
n_eval_envs: 20
save_freq: 300000
variants:
  "": {algos: [option_ppo]}
  discrete: {algos: [option_critic], envs: [CartPole-v1, Acrobot-v1]}
  default: {algos: [feudal], seeds: [30, 31, 32, 33, 34]}
