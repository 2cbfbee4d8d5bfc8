"""One learning rate for the actor, and another for the critics."""

import functools
from typing import Any

import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import update_learning_rate

from sb3_ext.common.arguments import require_between
from sb3_ext.common.schedules import ScheduleLike, make_schedule


class LearningRatesCallback(BaseCallback):
    """Gives a DDPG, TD3 or SAC separate learning rates, each a number or a schedule.

    One that is None stays the model's ``learning_rate``, as does that of SAC's entropy coefficient.

    :param actor: The actor's rate.
    :param critic: The critics' rate.
    """

    def __init__(self, actor: ScheduleLike | None = None, critic: ScheduleLike | None = None) -> None:
        super().__init__()
        given = {"actor": actor, "critic": critic}
        self._schedules = {
            part: make_schedule(rate, f"{part}_learning_rate") for part, rate in given.items() if rate is not None
        }
        for part, schedule in self._schedules.items():
            require_between(f"{part}_learning_rate", schedule(1.0), 0, float("inf"))
        self._hooks: list[Any] = []

    def _init_callback(self) -> None:
        self._on_training_end()
        for part in self._schedules:
            optimizer = getattr(getattr(self.model, part, None), "optimizer", None)
            if optimizer is None:
                raise ValueError(f"{part}_learning_rate is for DDPG, TD3 and SAC, not {type(self.model).__name__}.")
            # SB3 sets its one rate as each round of updates begins, which is after any callback.
            self._hooks.append(optimizer.register_step_pre_hook(functools.partial(self._set, part, self.model.start_time)))

    def _set(self, part: str, run: float, optimizer: th.optim.Optimizer, *_: Any) -> None:
        # SB3 tells no callback when ``learn`` ends in an exception, so a hook can outlive its run.
        if self.model.start_time == run:
            update_learning_rate(optimizer, rate := float(self._schedules[part](self.model._current_progress_remaining)))
            self.logger.record(f"train/{part}_learning_rate", rate)

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def get_checkpoint_state(self) -> None:
        """It has none."""

    def set_checkpoint_state(self, state: None) -> None:
        pass
