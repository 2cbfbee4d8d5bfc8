"""What the families' ``views.py`` share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.signal import lfilter
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.common.playing import acting, play
from sb3_ext.common.spaces import Batch, concatenate
from sb3_ext.onpolicy.stateful_policy import StatefulPolicy, Step

MAX_EPISODE_STEPS = 1000
MAX_PANELS = 12


@dataclass(frozen=True)
class ViewOptions:
    """What the user asked ``sb3-ext inspect`` for.

    :param episodes: Demonstrations to hold a world model against, in place of fresh episodes.
    """

    out: Path
    n_episodes: int = 5
    feature_names: list[str] | None = None
    episodes: Any = None

    def names(self, size: int) -> list[str]:
        """A name for each of an observation's ``size`` numbers."""
        if self.feature_names is not None and len(self.feature_names) != size:
            raise ValueError(f"--feature-names has {len(self.feature_names)} names, but an observation has {size} numbers.")
        return self.feature_names or [f"obs[{index}]" for index in range(size)]


def panels(n: int, n_columns: int = 3, size: tuple[float, float] = (4, 2.4)) -> tuple[Figure, list[Axes]]:
    """A figure with ``n`` panels of this size, in rows."""
    n_columns = min(n, n_columns)
    n_rows = math.ceil(n / n_columns)
    figure = Figure((max(size[0] * n_columns, 8), 0.8 + size[1] * n_rows), layout="constrained")
    return figure, [figure.add_subplot(n_rows, n_columns, index + 1) for index in range(n)]


@th.no_grad()
def play_episode(policy: StatefulPolicy, env: VecEnv, decide: Callable[..., Step] | None = None) -> dict[str, th.Tensor]:
    """The records of one deterministic episode, as (steps, ...), with its ``reward``.

    :param decide: Called in place of ``policy.step``.
    """
    policy.set_training_mode(False)
    records: list[dict[str, th.Tensor]] = []
    state = policy.initial_state(1)

    def act(obs: Batch, episode_start: np.ndarray) -> np.ndarray:
        nonlocal state
        actions, state, record = (decide or policy.step)(obs_as_tensor(obs, policy.device), state, deterministic=True)
        records.append(record)
        return policy.to_env_actions(actions)

    rewards = np.concatenate([step.reward for step in play(env, act, max_steps=MAX_EPISODE_STEPS)])
    return {name: th.cat([record[name] for record in records]).cpu() for name in records[0]} | {
        "reward": th.as_tensor(rewards)
    }


def play_stateless(model: BaseAlgorithm) -> tuple[Batch, list[float]]:
    """The observations, as tensors, and the rewards of one deterministic episode of a model that carries no state."""
    assert model.env is not None
    steps = list(play(model.env, acting(model), max_steps=MAX_EPISODE_STEPS))
    return obs_as_tensor(concatenate([step.obs for step in steps]), model.device), [step.reward[0] for step in steps]


def value_figure(episodes: list[tuple[Any, Any]], gamma: float) -> Figure:
    """:param episodes: Each one's predicted values, and its rewards."""
    figure, all_axes = panels(len(episodes))
    for axes, (values, rewards) in zip(all_axes, episodes, strict=True):
        returns = lfilter([1], [1, -gamma], np.asarray(rewards)[::-1])[::-1]
        axes.plot(values, label="Predicted value")
        axes.plot(returns, "k--", label="Discounted return to the episode's end")
        axes.set(xlabel="Step")
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure
