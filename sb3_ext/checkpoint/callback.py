"""The callback that makes a run resumable."""

import time
import warnings
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback

from sb3_ext.checkpoint.callback_state import capture_callbacks, restore_callbacks, walk
from sb3_ext.checkpoint.environments import capture_env, shield_workers
from sb3_ext.checkpoint.model_state import (
    capture_buffer,
    capture_logger,
    capture_randomness,
    loose_tensors,
    restore_randomness,
)
from sb3_ext.checkpoint.plain import has_protocol
from sb3_ext.checkpoint.signals import DeferredSignals
from sb3_ext.checkpoint.store import CheckpointError, CheckpointStore
from sb3_ext.common.arguments import require_integers


class ResumableCallback(BaseCallback):
    """Saves all that ``resume`` needs: at the start, at intervals, at the end, and on SIGTERM or SIGINT.

    It saves between an update and the next rollout. After a signal it raises ``SystemExit`` or ``KeyboardInterrupt``.

    :param save_freq: Steps between checkpoints, counted over all environments. 0 turns the periodic ones off.
    :param save_path: The run's folder. Checkpoints go into its ``checkpoints`` subfolder.
    :param keep: How many of the latest checkpoints stay.
    """

    def __init__(self, save_freq: int, save_path: str | Path, keep: int = 3, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.save_freq = save_freq
        self.keep = keep
        require_integers(self, 0, "save_freq")
        require_integers(self, 1, "keep")
        self._store = CheckpointStore(save_path)
        # Whatever else rebuilds the run: the Zoo's arguments, when it started it.
        self._config: Any = None
        self._resumed: dict[str, Any] | None = None
        self._saved_at: int | None = None
        self._seconds_before = 0.0
        self._completed = False

    def _adopt(self, model: BaseAlgorithm, state: dict[str, Any]) -> None:
        """Go on from a checkpoint whose model, buffer and environment are already restored."""
        self._resumed = {name: state[name] for name in ("callbacks", "randomness", "rollout_started")}
        self._config, self._seconds_before, self._saved_at = state["config"], state["seconds"], model.num_timesteps

    def get_checkpoint_state(self) -> None:
        """Its settings are in the checkpoint already, and must not be copied over those given to a resume."""

    def set_checkpoint_state(self, state: None) -> None:
        pass

    def _seconds(self) -> float:
        return self._seconds_before + time.monotonic() - self._started

    def _on_training_start(self) -> None:
        self._store.lock()
        paths = self._store.paths()
        if paths and (self._saved_at is None or self.model.num_timesteps < self._saved_at):
            self._store.unlock()
            raise CheckpointError(f"{self._store.run_folder} holds another run's checkpoints. Resume it, or use a new folder.")
        self._root: BaseCallback = self.locals["callback"]
        self._log_interval = self.locals.get("log_interval")
        self._started = time.monotonic()
        self._in_rollout = self._completed = False
        self._shield(True)
        self._signals = DeferredSignals(self.model)
        # A checkpoint is put back at the very point where it was taken, unless no rollout will follow.
        if self._resumed and (not self._resumed["rollout_started"] or self.num_timesteps >= self.locals["total_timesteps"]):
            self._restore()

    def _restore(self) -> None:
        assert self._resumed is not None
        restore_callbacks(self._root, self._resumed["callbacks"])
        restore_randomness(self.model, self._resumed["randomness"])
        self._resumed = None

    def _on_rollout_start(self) -> None:
        if self._resumed:
            self._restore()
        steps, last = self.model.num_timesteps, self._saved_at
        if self._signals.received:
            try:
                self._save(rollout_started=True)
            finally:
                self._release()
            print(f"{self._signals.received.name}: saved step {steps} in {self._store.run_folder}")
            self._signals.stop()
        if last is None or (self.save_freq > 0 and steps // self.save_freq > last // self.save_freq):
            self._save_or_warn(rollout_started=True)
        self._in_rollout = True

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        self._in_rollout = False

    def _on_training_end(self) -> None:
        self._completed = True
        self._save_or_warn(rollout_started=False)
        self._seconds_before = self._seconds()
        self._release()

    def _shield(self, shield: bool) -> None:
        for env in (self.training_env, *(c.eval_env for c in walk(self._root) if isinstance(c, EvalCallback))):
            shield_workers(env, shield)

    def _release(self) -> None:
        self._signals.release()
        self._shield(False)
        self._store.unlock()

    def _save_or_warn(self, rollout_started: bool) -> None:
        try:
            self._save(rollout_started)
        except Exception as error:
            # The training in memory is worth more than this one checkpoint.
            warnings.warn(f"No checkpoint at step {self.model.num_timesteps}; earlier ones are whole: {error!r}", stacklevel=2)

    def _save(self, rollout_started: bool) -> None:
        model = self.model
        self._saved_at = model.num_timesteps
        buffer = getattr(model, "replay_buffer", None)
        state = {
            "algorithm": vars(type(model)).get("_plain_class", type(model)),
            "config": self._config,
            "settings": {"save_freq": self.save_freq, "keep": self.keep, "verbose": self.verbose},
            "log_interval": self._log_interval,
            "seconds": self._seconds(),
            "rollout_started": rollout_started,
            # A callback has stopped training inside a step, which the environment took and the model never stored.
            "cut_short": self._in_rollout,
            "refilling": getattr(model, "_refilling", False),
            "own": model.get_checkpoint_state() if has_protocol(model) else None,  # type: ignore[attr-defined]
            "tensors": {name: [t.detach().cpu() for t in tensors] for name, tensors in loose_tensors(model).items()},
            "buffer": None if buffer is None else capture_buffer(buffer),
            "env": capture_env(self.training_env),
            "callbacks": capture_callbacks(self._root),
            "logger": capture_logger(model.logger, self._store.run_folder),
            "randomness": capture_randomness(model),
        }
        manifest = {
            "num_timesteps": model.num_timesteps,
            "total_timesteps": model._total_timesteps,
            "finished": self._completed,
        }
        path = self._store.write(model, manifest, state, self.keep)
        if self.verbose >= 1:
            print(f"Saved {path}")
