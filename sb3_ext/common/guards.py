"""Stops training at a value that would poison the weights, and keeps the step at which a callback stops it."""

from typing import Any

import numpy as np

from sb3_ext.common.copying import forget_distributions
from sb3_ext.common.stopping import Stateless, finish_step


class NonFiniteError(ValueError):
    """The environment returned NaN or infinity."""


class StepGuard(Stateless):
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

    def _on_rollout_end(self) -> None:
        # Its last step has been stored.
        self.locals = {}

    def _on_training_end(self) -> None:
        finish_step(self.model, self.locals)
        forget_distributions(self.model.policy)

    def _check(self, name: str, value: Any) -> None:
        if isinstance(value, dict):
            for key, part in value.items():
                self._check(f"{name} {key!r}", part)
        elif not np.isfinite(value).all():
            raise NonFiniteError(
                f"The environment returned a NaN or infinite {name} at step {self.num_timesteps}. "
                "Training stopped before learning from it."
            )
