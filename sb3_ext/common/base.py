"""The base of every algorithm here: saved models carry a format version, and settings take schedules."""

import copy
import inspect
from collections.abc import Iterable
from typing import Any

from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import FloatSchedule

from sb3_ext.common.copying import forget_distributions
from sb3_ext.common.final_observations import copy_final_observations
from sb3_ext.common.overrides import Adjustable
from sb3_ext.common.safeguards import Safeguards
from sb3_ext.common.saved_models import ModelPath
from sb3_ext.common.schedules import make_schedule

__all__ = ["ExtAlgorithm"]

MODEL_FORMAT = 3


class ExtAlgorithm(Adjustable, Safeguards):
    """What ``ExtOnPolicy`` and ``ExtOffPolicy`` share. An algorithm derives from one of those two."""

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        result = super()._setup_learn(*args, **kwargs)
        assert self.env is not None
        copy_final_observations(self.env, self)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """The copy shares the logger, which holds open files."""
        memo |= {id(value): value for value in vars(self).values() if isinstance(value, Logger)}
        forget_distributions(self.policy)
        twin = memo[id(self)] = object.__new__(type(self))
        # A method that is patched onto this model, as by ``ResumableCallback``, would go on acting on this model.
        own = {name: value for name, value in vars(self).items() if not inspect.isfunction(getattr(type(self), name, None))}
        # The last rollout has been learned from, and may be held by a callback with all that that has seen.
        own.pop("_rollout", None)
        vars(twin).update(copy.deepcopy(own, memo))
        return twin

    def _setup_lr_schedule(self) -> None:
        self.lr_schedule = FloatSchedule(make_schedule(self.learning_rate, "learning_rate"))

    def _now(self, name: str) -> float:
        """The present value of a setting that takes a schedule."""
        return float(make_schedule(getattr(self, name), name)(self._current_progress_remaining))

    def _share_with_policy(self, *names: str) -> None:
        """Pass on arguments of the algorithm that shape its networks."""
        for name in names:
            if self.policy_kwargs.get(name, getattr(self, name)) != getattr(self, name):
                raise ValueError(f"Give {name} to {type(self).__name__} itself, not in policy_kwargs.")
        self.policy_kwargs = self.policy_kwargs | {name: getattr(self, name) for name in names}

    def save(self, path: ModelPath, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """As in SB3, but an existing file is replaced only once the new one is whole."""
        self._sb3_ext_format = MODEL_FORMAT
        self._sb3_ext_class = next(cls.__name__ for cls in type(self).__mro__ if cls.__module__.startswith("sb3_ext."))
        super().save(path, exclude, include)

    @classmethod
    def _migrate(cls, path: ModelPath, saved: dict[str, Any]) -> dict[str, Any]:
        version = saved.get("_sb3_ext_format")
        if version is None:
            raise ValueError(f"{path} was not saved by sb3-ext: load it with the class that saved it, not {cls.__name__}.")
        if version > MODEL_FORMAT:
            raise ValueError(f"{path} has model format {version}: upgrade sb3-ext to load it.")
        return {}
