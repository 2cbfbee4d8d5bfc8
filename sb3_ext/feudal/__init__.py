"""FeUdal networks: a manager that sets goals, and a worker that is paid to follow them."""

from sb3_ext.feudal.feudal import Feudal
from sb3_ext.feudal.policies import FeudalCnnPolicy, FeudalPolicy

__all__ = ["Feudal", "FeudalCnnPolicy", "FeudalPolicy"]
