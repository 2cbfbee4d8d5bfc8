"""Agents with options: off-policy (OptionCritic) and on-policy (OptionPPO)."""

from sb3_ext.option_critic.option_critic import OptionCritic
from sb3_ext.option_critic.option_ppo import OptionPPO
from sb3_ext.option_critic.policies import OptionCriticCnnPolicy, OptionCriticPolicy, OptionPPOCnnPolicy, OptionPPOPolicy

__all__ = ["OptionCritic", "OptionCriticCnnPolicy", "OptionCriticPolicy", "OptionPPO", "OptionPPOCnnPolicy", "OptionPPOPolicy"]
