algos: [ddpg]
envs: [SB3Ext/ArmReach-v0]
seeds: [0, 1, 2]
n_timesteps: 16000
eval_freq: 1000
eval_episodes: 20
n_eval_envs: 20
save_freq: 100000
env_kwargs: {fixed_goal: true}
variants:
  her: {conf_file: "shipped:arm_her"}
  her-demonstrations: {conf_file: "shipped:arm_demonstrations"}
  her-goals-all: {conf_file: "shipped:arm_goal_generation"}
  her-goals-final:
    conf_file: shipped:arm_goal_generation
    hyperparams: {callback: [{sb3_ext.robotics.ClosestGoalCallback: {steps: final}}]}
  plain: {conf_file: "shipped:arm_her", hyperparams: {replay_buffer_class: null}}
  plain-demonstrations: {conf_file: "shipped:arm_demonstrations", hyperparams: {replay_buffer_class: null}}
  plain-goals-all: {conf_file: "shipped:arm_goal_generation", hyperparams: {replay_buffer_class: null}}
