algos: [hmbsac]
envs: [LunarLander-v3]
seeds: [25, 26, 27]
eval_freq: 4000
eval_episodes: 10
n_eval_envs: 10
