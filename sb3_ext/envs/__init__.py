"""The package's tasks, registered with Gymnasium on import."""

import gymnasium

gymnasium.register("SB3Ext/Point-v0", "sb3_ext.envs.point:PointEnv", max_episode_steps=100)
gymnasium.register("SB3Ext/SparsePendulum-v0", "sb3_ext.envs.sparse_pendulum:SparsePendulumEnv", max_episode_steps=400)
gymnasium.register("SB3Ext/FourRooms-v0", "sb3_ext.envs.four_rooms:FourRoomsEnv", max_episode_steps=1000)
gymnasium.register("SB3Ext/TMaze-v0", "sb3_ext.envs.t_maze:TMazeEnv")
gymnasium.register("SB3Ext/ArmReach-v0", "sb3_ext.envs.arm_reach:ArmReachEnv", max_episode_steps=50)
gymnasium.register("SB3Ext/MultiArmReach-v0", "sb3_ext.envs.multi_arm:MultiArmReachEnv", max_episode_steps=50)
gymnasium.register("SB3Ext/UnderwaterNav-v0", "sb3_ext.envs.underwater:UnderwaterNavEnv", max_episode_steps=500)
gymnasium.register("SB3Ext/QuadTank-v0", "sb3_ext.envs.quad_tank:QuadTankEnv", max_episode_steps=200)
gymnasium.register("SB3Ext/UnderwaterCamera-v0", "sb3_ext.envs.underwater_camera:UnderwaterCameraEnv", max_episode_steps=500)
gymnasium.register("SB3Ext/PixelReach-v0", "sb3_ext.envs.pixel_reach:PixelReachEnv", max_episode_steps=25)
gymnasium.register("SB3Ext/Heater-v0", "sb3_ext.envs.heater:HeaterEnv", max_episode_steps=150)
gymnasium.register("SB3Ext/Reactor-v0", "sb3_ext.envs.reactor:ReactorEnv", max_episode_steps=60)
gymnasium.register("SB3Ext/Column-v0", "sb3_ext.envs.column:ColumnEnv", max_episode_steps=1000)
gymnasium.register("SB3Ext/Building-v0", "sb3_ext.envs.building:BuildingEnv", max_episode_steps=384)
gymnasium.register("SB3Ext/Neutralizer-v0", "sb3_ext.envs.neutralizer:NeutralizerEnv", max_episode_steps=400)
