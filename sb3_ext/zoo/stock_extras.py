"""Entries of a hyperparameter file that give SB3's own algorithms what the Zoo has no way to ask for."""

import re
from typing import Any

import stable_baselines3 as sb3
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ext.common.arguments import resolve_function
from sb3_ext.exploration import LearningRatesCallback, NoiseCallback
from sb3_ext.robotics import HerReplayBuffer

RATE_KEYS = ("actor_learning_rate", "critic_learning_rate")
# The Zoo's own kinds, whose size is in noise_std.
_ZOO_NOISE = re.compile(r"[a-z _-]*(normal|ornstein-uhlenbeck)[a-z _-]*")


def extra_keys(cls: type) -> tuple[str, ...]:
    """The names that an entry for this algorithm may have beyond its constructor's and the Zoo's."""
    return RATE_KEYS if issubclass(cls, sb3.TD3 | sb3.SAC) else ()


def take_callbacks(hyperparams: dict[str, Any], cls: type) -> list[BaseCallback]:
    """Remove the entries that a callback carries out, and return those callbacks."""
    callbacks: list[BaseCallback] = []
    noise = hyperparams.get("noise_type")
    if noise is not None and not ("noise_std" in hyperparams and _ZOO_NOISE.fullmatch(str(noise))):
        callbacks.append(NoiseCallback(hyperparams.pop("noise_type")))
        hyperparams.pop("noise_std", None)
    if hyperparams.keys() & set(extra_keys(cls)):
        callbacks.append(LearningRatesCallback(*(hyperparams.pop(key, None) for key in RATE_KEYS)))
    return callbacks


def import_extractor(hyperparams: dict[str, Any]) -> None:
    """Replace the dotted path of a feature extractor by its class. The Zoo does so for the policy alone."""
    policy_kwargs = hyperparams.get("policy_kwargs")
    if isinstance(policy_kwargs, dict) and isinstance(policy_kwargs.get(name := "features_extractor_class"), str):
        hyperparams["policy_kwargs"] = policy_kwargs | {name: resolve_function(policy_kwargs[name], name)}


def allow_random_goals(hyperparams: dict[str, Any]) -> None:
    """SB3's buffer knows three strategies. For any other, ours takes its place."""
    strategy = (hyperparams.get("replay_buffer_kwargs") or {}).get("goal_selection_strategy")
    is_unknown = isinstance(strategy, str) and strategy.lower() not in ("future", "final", "episode")
    if hyperparams.get("replay_buffer_class") is sb3.HerReplayBuffer and is_unknown:
        hyperparams["replay_buffer_class"] = HerReplayBuffer
