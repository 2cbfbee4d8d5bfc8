"""Rainbow: six improvements to DQN, each with its own switch."""

from sb3_ext.rainbow.buffers import DictPrioritizedReplayBuffer, PrioritizedReplayBuffer
from sb3_ext.rainbow.policies import RainbowCnnPolicy, RainbowMultiInputPolicy, RainbowPolicy
from sb3_ext.rainbow.rainbow import Rainbow

__all__ = [
    "DictPrioritizedReplayBuffer",
    "PrioritizedReplayBuffer",
    "Rainbow",
    "RainbowCnnPolicy",
    "RainbowMultiInputPolicy",
    "RainbowPolicy",
]
