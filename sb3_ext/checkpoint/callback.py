"""The callback that makes a run resumable."""

import contextlib
import functools
import math
import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.checkpoint.callback_state import capture_callbacks, restore_callbacks, walk
from sb3_ext.checkpoint.environments import capture_env, end_stuck_workers, restore_records, shield_workers
from sb3_ext.checkpoint.failures import FailureWatch, is_worth_saving
from sb3_ext.checkpoint.model_state import (
    capture_buffer,
    capture_logger,
    capture_randomness,
    drop_later_events,
    loose_tensors,
    restore_randomness,
    take_out_arrays,
)
from sb3_ext.checkpoint.plain import has_protocol
from sb3_ext.checkpoint.signals import DeferredSignals
from sb3_ext.checkpoint.store import Checkpoint, CheckpointError, CheckpointStore
from sb3_ext.common.arguments import require_between, require_integers
from sb3_ext.common.run_summary import SUMMARY_NAME
from sb3_ext.common.safeguards import Safeguards
from sb3_ext.common.stopping import Stateless, at_end_of_learning, finish_step


class ResumableCallback(Stateless):
    """Saves all that ``resume`` needs: at the start, at intervals, at the end, on SIGTERM or SIGINT, and on an exception.

    It saves between an update and the next rollout. After a signal it raises ``SystemExit`` or ``KeyboardInterrupt``.

    :param save_freq: Steps between checkpoints, counted over all environments. 0 turns these off.
    :param save_path: The run's folder. Checkpoints go into its ``checkpoints`` subfolder.
    :param keep: How many of the latest checkpoints stay.
    :param save_seconds: Also save once this long has passed, unless saving would then take over a twentieth of the time.
    """

    def __init__(
        self, save_freq: int, save_path: str | Path, keep: int = 3, verbose: int = 0, save_seconds: float = math.inf
    ) -> None:
        super().__init__(verbose)
        self.save_freq = save_freq
        self.keep = keep
        self.save_seconds = save_seconds
        require_between("save_seconds", save_seconds, 0, math.inf)
        require_integers(self, 0, "save_freq")
        require_integers(self, 1, "keep")
        self._store = CheckpointStore(save_path)
        # Whatever else rebuilds the run: the Zoo's arguments, when it started it.
        self._config: Any = None
        self._resumed: dict[str, Any] | None = None
        self._saved_at: int | None = None
        self._seconds_before = 0.0
        # Where the run was started, which is where the user's own modules are.
        self._working_folder = os.getcwd()
        self._completed = False

    def _adopt(self, model: BaseAlgorithm, state: dict[str, Any], checkpoint: Checkpoint) -> None:
        """Go on from a checkpoint whose model, buffer and environment are already restored."""
        self._resumed = {name: state[name] for name in ("callbacks", "randomness", "rollout_started", "env")}
        self._resumed |= {"checkpoint": checkpoint, "logger": model.logger}
        self._working_folder = checkpoint.manifest.get("working_folder", self._working_folder)
        self._config, self._seconds_before, self._saved_at = state["config"], state["seconds"], model.num_timesteps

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
        self._due_at = self._started + self.save_seconds
        self._for_all_envs(functools.partial(shield_workers, shield=True))
        self._signals = DeferredSignals(functools.partial(self._for_all_envs, end_stuck_workers))
        self._watch = FailureWatch(self.model, self._root, self._on_failure)
        at_end_of_learning(self.model, self._release)
        # A checkpoint is put back at the very point where it was taken, unless no rollout will follow.
        if self._resumed and (not self._resumed["rollout_started"] or self.num_timesteps >= self.locals["total_timesteps"]):
            try:
                self._restore()
            except Exception:
                self._release()
                raise

    def _restore(self) -> None:
        """The resume has come far enough to count, and so this is where it first changes the run's files."""
        assert self._resumed is not None
        resumed, checkpoint = self._resumed, self._resumed["checkpoint"]
        restore_callbacks(self._root, resumed["callbacks"])
        restore_randomness(self.model, resumed["randomness"])
        restore_records(self.training_env, resumed["env"])
        drop_later_events(resumed["logger"], self.model.num_timesteps)
        checkpoint.set_damaged_aside()
        if self.model.num_timesteps < self.model._total_timesteps:
            (self._store.run_folder / SUMMARY_NAME).unlink(missing_ok=True)
            if checkpoint.manifest["finished"] or checkpoint.manifest["total_timesteps"] != self.model._total_timesteps:
                # A kill must not forget the new total.
                self._due_at = -math.inf
        self._resumed = None

    def _on_rollout_start(self) -> None:
        # No sooner: there is nothing to save yet, and the watch would miss an error in another callback's start.
        self._signals.hold()
        if self._resumed:
            self._restore()
        must_stop, is_due = self._decide()
        if must_stop:
            try:
                self._save(rollout_started=True)
            finally:
                self._release()
            self._obey_signal()
        if is_due:
            self._save_or_warn(rollout_started=True)
        self._in_rollout = True

    def _decide(self) -> tuple[bool, bool]:
        """Whether to save and stop, and whether to save and go on."""
        steps, last = self.model.num_timesteps, self._saved_at
        is_due = last is None or (self.save_freq > 0 and steps // self.save_freq > last // self.save_freq)
        return self._signals.received is not None, is_due or time.monotonic() >= self._due_at

    def _on_rollout_end(self) -> None:
        self._in_rollout = False

    def _on_training_end(self) -> None:
        if self._in_rollout:
            finish_step(self.model, self.locals)
        self._completed = True
        self._save_or_warn(rollout_started=False)
        self._seconds_before = self._seconds()
        self._release()
        self._obey_signal()

    def _on_failure(self) -> None:
        steps = self.model.num_timesteps
        has_news = self._resumed is None and steps != self._saved_at and is_worth_saving(self.model)
        if has_news and self._save_or_warn(rollout_started=True, after_failure=True):
            print(f"Training failed: saved step {steps} in {self._store.run_folder}")
        self._release()
        if self._signals.received:
            self._signals.stop()

    def _obey_signal(self) -> None:
        if self._signals.received:
            print(f"{self._signals.received.name}: saved step {self.model.num_timesteps} in {self._store.run_folder}")
            self._signals.stop()

    def _for_all_envs(self, function: Callable[[VecEnv], None]) -> None:
        for env in (self.training_env, *(c.eval_env for c in walk(self._root) if isinstance(c, EvalCallback))):
            # Workers may have died.
            with contextlib.suppress(OSError, EOFError):
                function(env)

    def _release(self) -> None:
        self._watch.release()
        self._signals.release()
        self._for_all_envs(functools.partial(shield_workers, shield=False))
        self._store.unlock()

    def _save_or_warn(self, rollout_started: bool, after_failure: bool = False) -> bool:
        started = time.monotonic()
        try:
            self._save(rollout_started, after_failure)
            return True
        except Exception as error:
            # The training in memory is worth more than this one checkpoint.
            warnings.warn(f"No checkpoint at step {self.model.num_timesteps}; earlier ones are whole: {error!r}", stacklevel=2)
            return False
        finally:
            self._due_at = started + max(self.save_seconds, 20 * (time.monotonic() - started))

    def _save(self, rollout_started: bool, after_failure: bool = False) -> None:
        self._write(rollout_started, after_failure)

    def _write(
        self,
        rollout_started: bool,
        after_failure: bool,
        notes: dict[str, Any] | None = None,
        attachments: Mapping[str, Iterable[bytes]] | None = None,
    ) -> Path:
        """:param notes: More entries for the manifest."""
        model = self.model
        self._saved_at = model.num_timesteps
        buffer = getattr(model, "replay_buffer", None)
        state: dict[str, Any] = {
            "algorithm": vars(type(model)).get("_plain_class", type(model)),
            "config": self._config,
            "settings": {
                "save_freq": self.save_freq,
                "keep": self.keep,
                "verbose": self.verbose,
                "save_seconds": self.save_seconds,
            },
            "log_interval": self._log_interval,
            "seconds": self._seconds(),
            "rollout_started": rollout_started,
            # An environment that failed inside a step has to be reset.
            "cut_short": after_failure and self._in_rollout,
            "failed": after_failure,
            "safeguarded": isinstance(model, Safeguards),
            "refilling": getattr(model, "_refilling", False),
            "own": model.get_checkpoint_state() if has_protocol(model) else None,  # type: ignore[attr-defined]
            "tensors": {name: [t.detach().cpu() for t in tensors] for name, tensors in loose_tensors(model).items()},
            "buffer": None if buffer is None else capture_buffer(buffer),
            "env": capture_env(self.training_env, after_failure),
            "callbacks": capture_callbacks(self._root, after_failure),
            "logger": capture_logger(model.logger, self._store.run_folder),
            "randomness": capture_randomness(model),
        }
        manifest = {
            "num_timesteps": model.num_timesteps,
            "total_timesteps": model._total_timesteps,
            "finished": self._completed,
            "working_folder": self._working_folder,
        }
        arrays = {} if buffer is None else take_out_arrays(state["buffer"])
        path = self._store.write(model, manifest | (notes or {}), state, self.keep, arrays, attachments or {})
        if self.verbose >= 1:
            print(f"Saved {path}")
        return path
