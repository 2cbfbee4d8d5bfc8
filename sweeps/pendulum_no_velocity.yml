algos: [hmbsac]
envs: [PendulumNoVel-v1]
seeds: [31, 32, 33]
eval_freq: 500
eval_episodes: 20
n_eval_envs: 20
