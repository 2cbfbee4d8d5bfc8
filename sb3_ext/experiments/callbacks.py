"""Callbacks for experiments, which a sweep file can name."""

from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, EvalCallback

from sb3_ext.checkpoint.callback_state import walk

__all__ = ["ChangeEnvCallback"]


class ChangeEnvCallback(BaseCallback):
    """Changes the task in mid-run: calls a method of the training and evaluation environments, once, after ``step``.

    :param step: Counted over all environments.
    :param method: The method's name.
    :param kwargs: Its arguments.
    """

    def __init__(self, step: int, method: str, kwargs: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.step, self.method, self.kwargs = step, method, kwargs or {}
        self.has_changed = False

    def _on_training_start(self) -> None:
        evaluations = [callback for callback in walk(self.locals["callback"]) if isinstance(callback, EvalCallback)]
        self._envs = [self.training_env, *(callback.eval_env for callback in evaluations)]
        if not self.training_env.has_attr(self.method):
            raise ValueError(f"The environment has no method {self.method!r}.")

    def _on_step(self) -> bool:
        if self.num_timesteps > self.step and not self.has_changed:
            for env in self._envs:
                env.env_method(self.method, **self.kwargs)
            self.has_changed = True
        return True
