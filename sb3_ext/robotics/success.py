"""Logs success in more detail than SB3's one rate."""

from collections import deque

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback


class SuccessLogCallback(BaseCallback):
    """Logs the success rate of each ``info["task"]``, and the length of successful episodes.

    :param window: The latest episodes that each figure covers.
    """

    def __init__(self, window: int = 100) -> None:
        super().__init__()
        self.window = window
        self.recent: dict[str, deque[float]] = {}

    def _add(self, tag: str, value: float) -> None:
        self.recent.setdefault(tag, deque(maxlen=self.window)).append(value)

    def _on_step(self) -> bool:
        if not any(self.locals["dones"]):
            return True
        for info, done in zip(self.locals["infos"], self.locals["dones"], strict=True):
            if done and "is_success" not in info:
                raise ValueError('SuccessLogCallback needs info["is_success"] at the end of each episode.')
            if done and "task" in info:
                self._add(f"success_rate/{info['task']}", float(info["is_success"]))
            if done and info["is_success"] and "episode" in info:
                self._add("rollout/steps_per_success", float(info["episode"]["l"]))
        for tag, values in self.recent.items():
            self.logger.record(tag, np.mean(values))
        return True
