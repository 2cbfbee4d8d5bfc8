# Each agent has its default entry: those for CartPole and Pendulum repeat it.
envs: [CartPole-v1, Acrobot-v1, Pendulum-v1]
seeds: [50, 51, 52]
eval_freq: 200000
eval_episodes: 20
n_eval_envs: 20
save_freq: 300000
variants:
  "": {algos: [option_ppo, feudal]}
  discrete: {algos: [option_critic], envs: [CartPole-v1, Acrobot-v1], seeds: [53, 54, 55]}
