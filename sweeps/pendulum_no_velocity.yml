algos: [hmbsac]
envs: [PendulumNoVel-v1]
seeds: [11, 25, 26]
eval_freq: 500
eval_episodes: 20
n_eval_envs: 20
