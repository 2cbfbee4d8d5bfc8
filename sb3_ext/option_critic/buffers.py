"""Replay buffers whose action is the pair (action, option)."""

from typing import Any

from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer


class OptionReplayBuffer(ReplayBuffer):
    def __init__(
        self, size: int, observation_space: spaces.Space, action_space: spaces.Discrete, n_options: int, **kwargs: Any
    ) -> None:
        super().__init__(size, observation_space, spaces.MultiDiscrete([int(action_space.n), n_options]), **kwargs)


class DictOptionReplayBuffer(OptionReplayBuffer, DictReplayBuffer):
    pass
