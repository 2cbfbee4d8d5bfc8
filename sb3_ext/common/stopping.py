"""What happens when a callback stops training."""

import sys
import traceback
from types import FrameType
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_ext.common.copying import forget_distributions


def is_learning(model: object, frame: FrameType | None = None) -> bool:
    """Whether ``model.learn`` is among the callers. A flag could not tell, since SB3 has no hook for an exception."""
    callers = traceback.walk_stack(frame or sys._getframe())
    return any(caller.f_code.co_name == "learn" and caller.f_locals.get("self") is model for caller, _ in callers)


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


class StepFinisher(BaseCallback):
    """Calls ``finish_step`` if training ends inside a rollout, and leaves a policy that can be copied."""

    _in_rollout = False

    def _on_rollout_start(self) -> None:
        self._in_rollout = True

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        self._in_rollout = False

    def _on_training_end(self) -> None:
        if self._in_rollout:
            finish_step(self.model, self.locals)
        forget_distributions(self.model.policy)

    def get_checkpoint_state(self) -> None:
        """A resume never starts inside a rollout."""

    def set_checkpoint_state(self, state: None) -> None:
        pass
