"""Model-based SAC, with optimism (HMBSAC) and without (MBSAC)."""

from sb3_ext.hmbsac.hmbsac import HMBSAC
from sb3_ext.hmbsac.mbsac import MBSAC
from sb3_ext.hmbsac.policies import HMBSACPolicy, MBSACPolicy

__all__ = ["HMBSAC", "MBSAC", "HMBSACPolicy", "MBSACPolicy"]
