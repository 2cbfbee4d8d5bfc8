"""More algorithms for Stable-Baselines3 and the RL Zoo. Importing the package registers its environments."""

from typing import TYPE_CHECKING, Any

from sb3_ext import envs as _envs  # noqa: F401
from sb3_ext._registry import ALGORITHMS as _ALGORITHMS

if TYPE_CHECKING:
    from sb3_ext.hmbsac import HMBSAC, MBSAC

__version__ = "0.1.0"
__all__ = ["HMBSAC", "MBSAC"]


def __getattr__(name: str) -> Any:
    # Algorithms load on first use, so that the command line's help doesn't wait for torch.
    for row in _ALGORITHMS.values():
        if row.class_name == name:
            return row.cls
    raise AttributeError(f"module 'sb3_ext' has no attribute {name!r}")
