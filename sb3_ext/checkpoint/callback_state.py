"""The state of a run's callbacks."""

import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback, ProgressBarCallback

from sb3_ext.checkpoint.environments import capture_env, restore_env, restore_records
from sb3_ext.checkpoint.plain import fingerprint, has_protocol, is_plain

# The last is set by ``FailureWatch``.
_LINKS = ("locals", "globals", "parent", "callbacks", "on_training_end")


def walk(root: BaseCallback) -> list[BaseCallback]:
    """A callback and all those inside it, each once."""
    found: dict[int, BaseCallback] = {}

    def visit(candidate: Any) -> None:
        if isinstance(candidate, BaseCallback) and id(candidate) not in found:
            found[id(candidate)] = candidate
            for child in (*getattr(candidate, "callbacks", ()), *vars(candidate).values()):
                visit(child)

    visit(root)
    return list(found.values())


def _by_name(root: BaseCallback) -> Iterator[tuple[str, Any]]:
    # By class and count, not by place: a progress bar or a list more or less must not shift the others.
    seen: Counter[str] = Counter()
    for callback in walk(root):
        name = type(callback).__name__
        seen[name] += 1
        yield f"{name} {seen[name]}", callback


def _others(callback: BaseCallback) -> str:
    """The fingerprint of what is not captured."""
    own = {} if isinstance(callback, ProgressBarCallback) else vars(callback)
    return fingerprint(value for key, value in own.items() if key not in _LINKS and not is_plain(value))


def capture_callbacks(root: BaseCallback, after_failure: bool = False) -> dict[str, dict[str, Any]]:
    states = {}
    for name, callback in _by_name(root):
        if has_protocol(callback):
            states[name] = {"attributes": {"n_calls": callback.n_calls}, "own": callback.get_checkpoint_state()}
            continue
        # Text is left out: it is paths, which change when the folder moves.
        own = {key: value for key, value in vars(callback).items() if key not in _LINKS and not isinstance(value, str | None)}
        states[name] = {
            "attributes": {key: value for key, value in own.items() if is_plain(value)},
            "others": _others(callback),
        }
        if isinstance(callback, EvalCallback):
            states[name]["env"] = capture_env(callback.eval_env, after_failure)
    return states


def restore_callbacks(root: BaseCallback, states: dict[str, dict[str, Any]]) -> None:
    evaluations = []
    for name, callback in _by_name(root):
        state = states.get(name, {"attributes": {}})
        vars(callback).update(state["attributes"])
        if "others" in state and state["others"] != _others(callback):
            warnings.warn(
                f"The resume may not be bit-exact: {type(callback).__name__} holds objects whose state could not be captured. "
                "Define get_checkpoint_state and set_checkpoint_state there.",
                stacklevel=1,
            )
        if "own" in state:
            callback.set_checkpoint_state(state["own"])
        if "env" in state:
            restore_env(callback.eval_env, state["env"])
            evaluations.append((callback, state["env"]))
    # Files are written only once nothing is left that could fail.
    for callback, env_state in evaluations:
        restore_records(callback.eval_env, env_state)
        _rewrite_evaluations(callback)


def _rewrite_evaluations(callback: EvalCallback) -> None:
    """The file may hold evaluations from after the checkpoint, or have been cut off by the kill."""
    if callback.log_path is not None and callback.evaluations_timesteps:
        columns: dict[str, Any] = {
            "timesteps": callback.evaluations_timesteps,
            "results": callback.evaluations_results,
            "ep_lengths": callback.evaluations_length,
            "successes": callback.evaluations_successes,
        }
        np.savez(callback.log_path, **{name: column for name, column in columns.items() if column})
