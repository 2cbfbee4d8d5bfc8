"""Mixins that make an SB3 algorithm safe to kill and to continue. Ours inherit them; ``safeguarded`` lends them to others."""

import copy
import functools
import glob
import os
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import DictReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.logger import HumanOutputFormat, Logger, configure
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, TrainFreq
from stable_baselines3.common.utils import configure_logger, get_latest_run_id

from sb3_ext.common.arguments import plain_numbers
from sb3_ext.common.border import STANDS_IN, Border
from sb3_ext.common.clone_guard import CloneGuard
from sb3_ext.common.files import atomic_write
from sb3_ext.common.guards import StepGuard
from sb3_ext.common.normalization import normalizes_observations
from sb3_ext.common.overrides import Adjustable
from sb3_ext.common.patching import shadowed
from sb3_ext.common.replay import close_episodes, forget_outcomes, n_transitions
from sb3_ext.common.saved_models import ModelPath
from sb3_ext.common.sb3_settings import AdjustableOffPolicy, AdjustableOnPolicy
from sb3_ext.common.schedules import make_schedule
from sb3_ext.common.stopping import learning
from sb3_ext.common.threads import training_threads

SelfOffPolicy = TypeVar("SelfOffPolicy", bound="OffPolicySafeguards")


def clean_optimizers(model: BaseAlgorithm) -> None:
    """Rid the optimisers' settings of NumPy's numbers, with which the saved file could not be loaded."""
    for name in model._get_torch_save_params()[0]:
        for group in getattr(recursive_getattr(model, name), "param_groups", ()):
            group.update({key: plain_numbers(value) for key, value in group.items() if key != "params"})


def _opened(path: ModelPath, suffix: str) -> AbstractContextManager[Any]:
    if not isinstance(path, str | Path):
        return nullcontext(path)
    return atomic_write(Path(path) if Path(path).suffix else Path(path).with_suffix(suffix))


class Safeguards(BaseAlgorithm):
    """Atomic saves, a stop at the first NaN, and a ``learn(reset_num_timesteps=False)`` that carries on."""

    # The step counts at which schedules start and end. They hold their final values beyond the end.
    _schedule_start: int = 0
    _schedule_horizon: int = 0
    # Set by a warm start: the next ``learn`` starts the schedules anew, even if the step counter goes on.
    _restarts_schedules = False
    # The state of a ``CloneGuard``, for a model that started as a clone.
    _clone_guard: dict[str, Any] | None = None

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        total_timesteps = plain_numbers(total_timesteps)
        if reset_num_timesteps or self.num_timesteps == 0 or self._restarts_schedules:
            self._schedule_start = 0 if reset_num_timesteps else self.num_timesteps
            self._schedule_horizon = self._schedule_start + total_timesteps
            self._current_progress_remaining, self._restarts_schedules = 1.0, False
            self._on_schedules_start()
        else:
            self._schedule_horizon = self._schedule_horizon or self._total_timesteps
            if total_timesteps > max(self._schedule_horizon - self.num_timesteps, 0):
                self._warn_of_spent_schedules()
        if reset_num_timesteps or self._last_obs is None:
            if (buffer := getattr(self, "replay_buffer", None)) is not None:
                close_episodes(buffer)
            self._on_env_reset()
        self._expects_normalized_obs = normalizes_observations(self._vec_normalize_env)
        if not self._custom_logger and (reset_num_timesteps or not self._can_keep_logger(tb_log_name)):
            self._logger = self._new_logger(tb_log_name)
        with shadowed(self, _custom_logger=True):
            result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        # The environment may write into the array that its reset has returned.
        self._last_obs = copy.deepcopy(self._last_obs)
        return result

    def _now(self, name: str) -> float:
        """The present value of a setting that takes a schedule."""
        return float(make_schedule(getattr(self, name), name)(self._current_progress_remaining))

    def _warn_of_spent_schedules(self) -> None:
        clip_range = make_schedule(getattr(self, "clip_range", 1.0), "clip_range")
        for name, schedule in (("learning rate", self.lr_schedule), ("clip range", clip_range)):
            if schedule(0.0) == 0:
                warnings.warn(
                    f"The {name}'s schedule ends at 0 at step {self._schedule_horizon}, so nothing is learned after "
                    "that. To learn more, warm-start from the saved model, which starts the schedules anew.",
                    stacklevel=4,
                )
                return

    def _on_schedules_start(self) -> None:
        """Called as ``learn`` starts the schedules from their first values."""

    def _on_env_reset(self) -> None:
        """Called as ``learn`` is about to reset the environments, for whatever follows their episodes."""

    def _can_keep_logger(self, tb_log_name: str) -> bool:
        """SB3 would go on in the newest folder of this name, which may be another run's. A loaded model gets a new one."""
        if not hasattr(self, "_logger") or not self.logger.dir or not self.tensorboard_log:
            return False
        prints = any(isinstance(output, HumanOutputFormat) for output in self.logger.output_formats)
        is_ours = Path(self.logger.dir.rpartition("_")[0]) == Path(self.tensorboard_log, tb_log_name)
        return is_ours and prints == (self.verbose > 0)

    def _new_logger(self, tb_log_name: str) -> Logger:
        if self.tensorboard_log is None:
            return configure_logger(self.verbose)
        # SB3 reads the folder's name as a pattern, and so would put every run in the same place if it has brackets.
        number = get_latest_run_id(glob.escape(os.fspath(self.tensorboard_log)), tb_log_name) + 1
        outputs = ["stdout", "tensorboard"] if self.verbose > 0 else ["tensorboard"]
        return configure(os.path.join(self.tensorboard_log, f"{tb_log_name}_{number}"), outputs)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        if 0 < self._schedule_horizon < total_timesteps:
            num_timesteps, total_timesteps = min(num_timesteps, self._schedule_horizon), self._schedule_horizon
        # A schedule that has reached 0 would turn negative in a last rollout that overshoots the total.
        start = self._schedule_start
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps) - start, total_timesteps - start)

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        ours = [StepGuard(), *([] if self._clone_guard is None else [CloneGuard(self._clone_guard)])]
        for own in ours:
            own.init_callback(self)
        callbacks = CallbackList([*ours, super()._init_callback(callback, progress_bar)])
        callbacks.model = self
        return callbacks

    def save(self, path: ModelPath, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """As in SB3, but an existing file is replaced only once the new one is whole."""
        clean_optimizers(self)
        if normalizes_observations(self._vec_normalize_env):
            self._expects_normalized_obs = True
        with _opened(path, ".zip") as file:
            super().save(file, exclude, include)


class OffPolicySafeguards(OffPolicyAlgorithm, Safeguards):
    """The off-policy loop, aware that a model may be trained already while its replay buffer is empty."""

    # Whether the model was loaded and is still gathering enough data to train on.
    _refilling = False

    def _setup_model(self) -> None:
        self._refilling = self._n_updates > 0
        is_her = self.replay_buffer_class is not None and issubclass(self.replay_buffer_class, HerReplayBuffer)
        if self.env is None and is_her:
            # SB3 would refuse to build this one without an environment.
            self.replay_buffer = DictReplayBuffer(1, self.observation_space, self.action_space, self.device)  # type: ignore[arg-type]
        # Without one it is loaded to act, and ``set_env`` makes the real buffer if it is ever needed.
        with shadowed(self, buffer_size=1 if self.env is None else self.buffer_size), warnings.catch_warnings():
            if "n_steps" in self.replay_buffer_kwargs:
                warnings.filterwarnings("ignore", "`n_steps=.*` is ignored")
            super()._setup_model()

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        had_no_env = self.env is None
        super().set_env(env, force_reset)
        assert self.replay_buffer is not None
        if had_no_env and self.replay_buffer.size() == 0:
            self._renew_replay_buffer()

    def save_replay_buffer(self, path: ModelPath) -> None:
        """As in SB3, but an existing file is replaced only once the new one is whole."""
        with _opened(path, ".pkl") as file:
            super().save_replay_buffer(file)

    def _renew_replay_buffer(self) -> None:
        assert self.replay_buffer_class is not None
        for_her: dict[str, Any] = {"env": self.env} if issubclass(self.replay_buffer_class, HerReplayBuffer) else {}
        self.replay_buffer = self.replay_buffer_class(
            self.buffer_size,
            self.observation_space,
            self.action_space,
            device=self.device,
            n_envs=self.n_envs,
            optimize_memory_usage=self.optimize_memory_usage,
            **self.replay_buffer_kwargs | for_her,
        )

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        assert self.replay_buffer is not None
        if self.replay_buffer.n_envs != self.n_envs:
            raise ValueError(f"The replay buffer was filled with n_envs={self.replay_buffer.n_envs}, not {self.n_envs}.")
        return super()._setup_learn(*args, **kwargs)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        return super()._sample_action(0 if self._n_updates > 0 else learning_starts, action_noise, n_envs)

    def _store_transition(
        self, replay_buffer: Any, action: Any, new_obs: Any, reward: Any, dones: np.ndarray, infos: Any
    ) -> None:
        super()._store_transition(replay_buffer, action, new_obs, reward, dones, infos)
        if unknown := [index for index, info in enumerate(infos) if STANDS_IN in info]:
            forget_outcomes(replay_buffer, unknown)

    def _updates_due(self, n_steps: int) -> int:
        """The gradient steps that follow a rollout of ``n_steps``."""
        return self.gradient_steps if self.gradient_steps >= 0 else n_steps

    def _data_needed(self) -> int:
        """Updates wait until the buffer holds more transitions than this."""
        return max(self.learning_starts, self.batch_size) if self._refilling else self.learning_starts

    def _ready_to_train(self) -> bool:
        assert self.replay_buffer is not None
        if not self.replay_buffer.full and n_transitions(self.replay_buffer) <= self._data_needed():
            return False
        self._refilling = False
        return self._n_updates > 0 or self.num_timesteps > self.learning_starts

    def learn(
        self: SelfOffPolicy,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfOffPolicy:
        """As in SB3, but updates wait for the data in the buffer instead of the step counter."""
        with training_threads(self.policy), learning(self):
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name or type(self).__name__, progress_bar
            )
            callback.on_training_start(locals(), globals())
            assert self.env is not None and self.replay_buffer is not None and isinstance(self.train_freq, TrainFreq)
            while self.num_timesteps < total_timesteps:
                rollout = self.collect_rollouts(
                    Border(self.env, self._last_obs),
                    callback,
                    self.train_freq,
                    self.replay_buffer,
                    self.action_noise,
                    self.learning_starts,
                    log_interval,
                )
                if not rollout.continue_training:
                    break
                gradient_steps = self._updates_due(rollout.episode_timesteps)
                if gradient_steps > 0 and self._ready_to_train():
                    self.train(gradient_steps=gradient_steps, batch_size=self.batch_size)
            callback.on_training_end()
        return self


@functools.cache
def safeguarded(cls: type[BaseAlgorithm]) -> Any:
    """``cls`` with checked overrides above it and the safeguards beneath it. What it saves still loads with plain ``cls``."""
    if issubclass(cls, Safeguards):
        return cls
    bases: tuple[type, ...] = (Adjustable, cls, Safeguards)
    if issubclass(cls, OffPolicyAlgorithm):
        bases = (AdjustableOffPolicy, cls, OffPolicySafeguards)
    elif issubclass(cls, OnPolicyAlgorithm):
        bases = (AdjustableOnPolicy, cls, Safeguards)
    return type(cls)(cls.__name__, bases, {"_plain_class": cls})  # type: ignore[misc]
