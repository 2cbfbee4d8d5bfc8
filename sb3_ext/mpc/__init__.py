"""Model predictive control on a learned model."""

from sb3_ext.mpc.mpc import MPC
from sb3_ext.mpc.policies import MPCPolicy

__all__ = ["MPC", "MPCPolicy"]
