# Stock SAC beside pendulum.yml, with the Zoo's entry.
algos: [sac]
envs: [Pendulum-v1]
seeds: [0, 1, 2]
n_timesteps: 5000
eval_freq: 250
eval_episodes: 20
n_eval_envs: 20
