"""What happens when training ends, or a callback stops it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

# For each model that is inside ``learning``, what to undo at the end. It is no attribute, which a save or a copy would take.
_LEARNING: dict[int, ExitStack] = {}


@contextmanager
def learning(model: object) -> Iterator[None]:
    """Encloses ``model.learn``, of whose exceptions SB3 tells no callback."""
    with ExitStack() as _LEARNING[id(model)]:
        at_end_of_learning(model, lambda: _LEARNING.pop(id(model), None))
        yield


def is_learning(model: object) -> bool:
    return id(model) in _LEARNING


def at_end_of_learning(model: object, function: Callable[[], object]) -> None:
    """Have ``function`` called however ``learn`` ends. A stock model that is not safeguarded never calls it."""
    if is_learning(model):
        _LEARNING[id(model)].callback(function)


def finish_step(model: Any, step: dict[str, Any]) -> None:
    """Take note of the step at which a callback stopped training, unless that has been done.

    SB3 returns at once. The model would lose that step, and go on from an observation that the environment has left.

    :param step: The local variables of the rollout.
    """
    if "new_obs" not in step or model._last_obs is step["new_obs"]:
        return
    new_obs, dones, infos = step["new_obs"], step["dones"], step["infos"]
    model._update_info_buffer(infos, dones)
    if isinstance(model, OffPolicyAlgorithm):
        model._store_transition(step["replay_buffer"], step["buffer_actions"], new_obs, step["rewards"], dones, infos)
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
        model._on_step()
        model._episode_num += int(np.sum(dones))
        return
    model._last_obs, model._last_episode_starts = new_obs, dones
    if "lstm_states" in step:
        model._last_lstm_states = step["lstm_states"]


class Stateless(BaseCallback):
    """A callback of which a checkpoint takes nothing."""

    def _on_step(self) -> bool:
        return True

    def get_checkpoint_state(self) -> None:
        pass

    def set_checkpoint_state(self, state: None) -> None:
        pass
