"""UNREAL: a recurrent actor-critic with three auxiliary losses."""

from sb3_ext.unreal.policies import UNREALCnnPolicy, UNREALPolicy
from sb3_ext.unreal.unreal import UNREAL

__all__ = ["UNREAL", "UNREALCnnPolicy", "UNREALPolicy"]
