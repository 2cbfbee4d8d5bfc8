"""Makes this package's algorithms and environments available to the RL Zoo's own commands."""

from sb3_ext.zoo.patches import register

__all__ = ["register"]
