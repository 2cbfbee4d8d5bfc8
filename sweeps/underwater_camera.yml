algos: [ppo]
envs: [SB3Ext/UnderwaterCamera-v0]
conf_file: shipped:underwater_camera
seeds: [0, 1, 2]
eval_freq: 51200
eval_episodes: 20
n_eval_envs: 20
save_freq: 100000
variants:
  predicted:
  true_depth: {hyperparams: {env_wrapper: [sb3_ext.robotics.TrueDepth]}}
  sonar_alone:
    hyperparams:
      env_wrapper: [{gymnasium.wrappers.FilterObservation: {filter_keys: [action, goal, sonar, visibility]}}]
      policy: MultiInputPolicy
      policy_kwargs: {net_arch: [128, 128], log_std_init: -0.7}
