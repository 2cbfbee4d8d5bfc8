"""Wrappers, callbacks and networks that add robotics methods to stock SB3 algorithms."""

from sb3_ext.robotics.controllers import Controller
from sb3_ext.robotics.depth.network import DepthNetwork
from sb3_ext.robotics.depth.wrappers import PredictedDepth, TrueDepth
from sb3_ext.robotics.depth_history import DepthHistoryExtractor, DepthHistoryPolicy
from sb3_ext.robotics.goal_generation import ClosestGoalCallback, ExplorationGoal
from sb3_ext.robotics.her import HerReplayBuffer, PixelGoalExtractor
from sb3_ext.robotics.preloading import PreloadCallback, preload_demonstrations
from sb3_ext.robotics.success import SuccessLogCallback
from sb3_ext.robotics.tracking import ExpertTracking

__all__ = [
    "ClosestGoalCallback",
    "Controller",
    "DepthHistoryExtractor",
    "DepthHistoryPolicy",
    "DepthNetwork",
    "ExpertTracking",
    "ExplorationGoal",
    "HerReplayBuffer",
    "PixelGoalExtractor",
    "PredictedDepth",
    "PreloadCallback",
    "SuccessLogCallback",
    "TrueDepth",
    "preload_demonstrations",
]
