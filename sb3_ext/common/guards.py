"""Stops training when the environment returns a value that would poison the weights."""

from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback


class NonFiniteError(ValueError):
    """The environment returned NaN or infinity."""


class FiniteGuard(BaseCallback):
    """Checks every step as it arrives, which is before it is stored or learned from."""

    def _on_training_start(self) -> None:
        self._check("observation", self.model._last_obs)

    def _on_step(self) -> bool:
        if "new_obs" not in self.locals:
            # ARS runs whole episodes out of its callbacks' sight.
            return True
        self._check("observation", self.locals["new_obs"])
        self._check("reward", self.locals["rewards"])
        for index in np.flatnonzero(self.locals["dones"]):
            self._check("final observation", self.locals["infos"][index]["terminal_observation"])
        return True

    def _check(self, name: str, value: Any) -> None:
        if isinstance(value, dict):
            for key, part in value.items():
                self._check(f"{name} {key!r}", part)
        elif not np.isfinite(value).all():
            raise NonFiniteError(
                f"The environment returned a NaN or infinite {name} at step {self.num_timesteps}. "
                "Training stopped before learning from it."
            )
