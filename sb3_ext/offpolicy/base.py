"""The base of the off-policy algorithms."""

from sb3_ext.common.base import ExtAlgorithm
from sb3_ext.common.safeguards import OffPolicySafeguards
from sb3_ext.common.sb3_settings import AdjustableOffPolicy


class ExtOffPolicy(ExtAlgorithm, AdjustableOffPolicy, OffPolicySafeguards):
    """SB3's off-policy loop, safe to kill, continue and adjust. To build on a stock algorithm, list that after this class."""
