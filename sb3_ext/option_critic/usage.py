"""Counts how the options are used, so that either kind of collapse shows."""

import numpy as np
from torch import Tensor

from sb3_ext.option_critic.losses import NO_OPTION


class OptionUsage:
    """Totals over the records of a policy's steps."""

    def __init__(self, n_options: int) -> None:
        self.steps, self.spells = np.zeros((2, n_options), int)
        self.n_stops = self.n_chances_to_stop = 0

    def add(self, record: dict[str, Tensor]) -> None:
        option, previous, stopped = (record[name].cpu().numpy().ravel() for name in ("option", "previous", "stopped"))
        np.add.at(self.steps, option, 1)
        np.add.at(self.spells, option, option != previous)
        self.n_stops += int(stopped.sum())
        self.n_chances_to_stop += int((previous != NO_OPTION).sum())

    @property
    def shares(self) -> np.ndarray:
        return self.steps / max(self.steps.sum(), 1)

    @property
    def durations(self) -> np.ndarray:
        """Each option's mean spell, which ends when another option takes over or the episode does."""
        return self.steps / np.maximum(self.spells, 1)

    def figures(self) -> dict[str, float]:
        """By TensorBoard tag."""
        return {f"options/usage_{option}": share for option, share in enumerate(self.shares)} | {
            "options/duration": self.steps.sum() / max(self.spells.sum(), 1),
            "options/termination_rate": self.n_stops / max(self.n_chances_to_stop, 1),
        }
