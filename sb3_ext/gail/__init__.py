"""Imitation learning: cloning, and adversarial imitation on and off policy."""

from sb3_ext.gail.bc import BC
from sb3_ext.gail.dac import DAC
from sb3_ext.gail.gail import GAIL

__all__ = ["BC", "DAC", "GAIL"]
