"""Returns of another kind than the one that SB3's ``Monitor`` adds up."""

from collections import deque

import numpy as np
from stable_baselines3.common.logger import Logger


class EpisodeReturns:
    """Follows each environment's episode across rollouts, and keeps the last ``window`` returns."""

    def __init__(self, n_envs: int, window: int, gamma: float = 1.0) -> None:
        self.gamma, self.running, self.discounts = gamma, np.zeros(n_envs), np.ones(n_envs)
        self.finished: deque[float] = deque(maxlen=window)

    def add(self, rewards: np.ndarray, dones: np.ndarray) -> None:
        """Both are (steps, envs)."""
        for reward, done in zip(rewards, dones, strict=True):
            self.running += self.discounts * reward
            self.finished.extend(self.running[done])
            self.running[done], self.discounts = 0, np.where(done, 1, self.gamma * self.discounts)

    def log(self, logger: Logger, tag: str) -> None:
        if self.finished:
            logger.record(tag, np.mean(self.finished))
