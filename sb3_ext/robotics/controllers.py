"""Frozen controllers: a function, or a trained model's policy."""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.utils import ConstantSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.checkpoint.warm_starting import saved_statistics
from sb3_ext.common.arguments import resolve_function
from sb3_ext.common.normalization import ObservationStatistics, require_statistics
from sb3_ext.common.spaces import Batch, length

# A function of a batch of observations, in any form that ``resolve_function`` takes; a model; or its path.
ControllerLike = Any
_OR_RAW = ". If it saw raw observations, give a function that calls its predict."


class _FrozenPolicy:
    """A private copy, on the CPU, with the statistics that it was trained under."""

    def __init__(
        self, cls: Callable[..., BasePolicy], arguments: dict[str, Any], weights: Any, statistics: VecNormalize | None
    ) -> None:
        # Building it must not draw from the run's own random numbers.
        with th.random.fork_rng(devices=[]):
            self.policy = cls(**arguments | {"lr_schedule": ConstantSchedule(0)})
        self.policy.load_state_dict(weights)
        self.statistics = copy.deepcopy(ObservationStatistics(statistics))

    def __call__(self, obs: Batch) -> np.ndarray:
        actions, state = self.policy.predict(self.statistics.normalize(obs), deterministic=True)
        if state is not None:
            raise ValueError(f"{type(self.policy).__name__} carries a state from step to step, which a controller cannot")
        return actions


def _frozen(saved: dict[str, Any], weights: Any, statistics: VecNormalize | None) -> _FrozenPolicy:
    arguments = {name: saved[name] for name in ("observation_space", "action_space")} | saved["policy_kwargs"]
    # On-policy algorithms pass this to their policies outside policy_kwargs.
    return _FrozenPolicy(
        saved["policy_class"], arguments | ({"use_sde": True} if saved["use_sde"] else {}), weights, statistics
    )


def _function(source: ControllerLike, name: str) -> Callable[[Batch], Any]:
    if isinstance(source, BaseAlgorithm):
        if not hasattr(source, "_logger"):
            require_statistics(vars(source), source.get_vec_normalize_env(), f"Load {name} with its VecNormalize{_OR_RAW}")
        return _frozen(vars(source), source.policy.state_dict(), source.get_vec_normalize_env())
    if isinstance(source, os.PathLike) or (isinstance(source, str) and source.endswith(".zip")):
        path = Path(source).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"{name}: the model {path.absolute()} does not exist.")
        saved, weights, _ = load_from_zip_file(path, device="cpu")
        statistics = saved_statistics(path)
        require_statistics(saved or {}, statistics, f"Put vecnormalize.pkl beside {path}{_OR_RAW}")
        return _frozen(saved or {}, weights["policy"], statistics or None)
    return resolve_function(source, name)


class Controller:
    """Maps a batch of raw observations to a batch of actions.

    :param source: A function that does, its dotted path, an SB3 model, or the path of one, ending in ``.zip``.
    :param shape: Of one action. Any other answer is an error.
    :param name: What errors call it.
    """

    def __init__(self, source: ControllerLike, shape: tuple[int, ...], name: str = "controller") -> None:
        self.function, self.shape, self.name = _function(source, name), shape, name

    def __call__(self, obs: Batch) -> np.ndarray:
        wanted = (length(obs), *self.shape)
        try:
            actions = np.asarray(self.function(obs), np.float32)
        except (ValueError, IndexError, TypeError, KeyError) as error:
            raise ValueError(f"{self.name} failed on a batch of {wanted[0]} observations: {error!r}") from error
        if actions.shape != wanted and (self.shape, actions.shape) != ((1,), wanted[:1]):
            raise ValueError(f"{self.name} must turn a batch of observations into shape {wanted}, but gave {actions.shape}.")
        if not np.isfinite(actions).all():
            raise ValueError(f"{self.name} gave a NaN or infinite action.")
        return actions.reshape(wanted)

    def predict(self, observation: Batch, *args: Any, **kwargs: Any) -> tuple[np.ndarray, None]:
        """For ``evaluate_policy`` and ``record_demonstrations``, on a vectorised environment."""
        return self(observation), None
