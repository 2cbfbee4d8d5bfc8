"""Exploration noise and separate learning rates for SB3's DDPG, TD3 and SAC."""

from sb3_ext.exploration.learning_rates import LearningRatesCallback
from sb3_ext.exploration.noise import NoiseCallback
from sb3_ext.exploration.policies import LayerNormSACPolicy, LayerNormTD3Policy

__all__ = ["LayerNormSACPolicy", "LayerNormTD3Policy", "LearningRatesCallback", "NoiseCallback"]
