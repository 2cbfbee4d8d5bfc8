"""More algorithms for Stable-Baselines3 and the RL Zoo. Importing the package registers its environments."""

from typing import TYPE_CHECKING, Any

from sb3_ext import _moved  # noqa: F401
from sb3_ext import envs as _envs  # noqa: F401
from sb3_ext._registry import ALGORITHMS as _ALGORITHMS

if TYPE_CHECKING:
    from sb3_ext.feudal import Feudal
    from sb3_ext.gail import BC, DAC, GAIL
    from sb3_ext.hmbsac import HMBSAC, MBSAC
    from sb3_ext.metricrl import MetricRL
    from sb3_ext.mpc import MPC
    from sb3_ext.option_critic import OptionCritic, OptionPPO
    from sb3_ext.pnn import ProgressiveDQN
    from sb3_ext.rainbow import Rainbow
    from sb3_ext.residual_sac import ResidualSAC
    from sb3_ext.unreal import UNREAL

__version__ = "0.4.0"
__all__ = [
    "BC",
    "DAC",
    "GAIL",
    "HMBSAC",
    "MBSAC",
    "MPC",
    "UNREAL",
    "Feudal",
    "MetricRL",
    "OptionCritic",
    "OptionPPO",
    "ProgressiveDQN",
    "Rainbow",
    "ResidualSAC",
]


def __getattr__(name: str) -> Any:
    # Algorithms load on first use, so that the command line's help doesn't wait for torch.
    for row in _ALGORITHMS.values():
        if row.class_name == name:
            return row.cls
    raise AttributeError(f"module 'sb3_ext' has no attribute {name!r}")
