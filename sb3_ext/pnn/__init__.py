"""Progressive networks: a DQN that learns task after task and forgets none."""

from sb3_ext.pnn.pnn import ProgressiveDQN
from sb3_ext.pnn.policies import ProgressiveCnnPolicy, ProgressiveMultiInputPolicy, ProgressivePolicy

__all__ = ["ProgressiveCnnPolicy", "ProgressiveDQN", "ProgressiveMultiInputPolicy", "ProgressivePolicy"]
