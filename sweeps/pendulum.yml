algos: [hmbsac]
envs: [Pendulum-v1]
seeds: [43, 44, 45, 46, 47, 48, 49, 50, 51, 52, 53, 54, 55, 56, 57, 58, 59, 60, 61, 62]
eval_freq: 100
eval_episodes: 20
n_eval_envs: 20
hyperparams: {torch_compile: true}
