"""A policy of a few readable rules: near this state, take this action."""

from sb3_ext.metricrl.metricrl import MetricRL
from sb3_ext.metricrl.policies import MetricPolicy
from sb3_ext.metricrl.rules import Explanation

__all__ = ["Explanation", "MetricPolicy", "MetricRL"]
