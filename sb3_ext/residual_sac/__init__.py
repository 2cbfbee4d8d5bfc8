"""ResidualSAC: SAC that corrects a controller you already have."""

from sb3_ext.residual_sac.policies import ResidualCnnPolicy, ResidualMultiInputPolicy, ResidualPolicy
from sb3_ext.residual_sac.residual_sac import ResidualSAC

__all__ = ["ResidualCnnPolicy", "ResidualMultiInputPolicy", "ResidualPolicy", "ResidualSAC"]
