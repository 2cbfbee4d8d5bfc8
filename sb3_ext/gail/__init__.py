"""Generative adversarial imitation learning."""

from sb3_ext.gail.gail import GAIL

__all__ = ["GAIL"]
