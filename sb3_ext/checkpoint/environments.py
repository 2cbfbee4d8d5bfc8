"""The state of a vectorised environment, wherever its copies run."""

import atexit
import contextlib
import signal
import time
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_ext.checkpoint.layers import capture_layer, layer_name, restore_layer, restore_monitor
from sb3_ext.checkpoint.plain import capture_generators, restore_generators
from sb3_ext.checkpoint.store import CheckpointError
from sb3_ext.common.pipeline import env_layers


def _apply(env: gym.Env, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(env, *arguments)


# A VecEnv can only call methods that its environments already have. A worker process imports this module when it
# unpickles one of the functions below, and so has this one by the time it is looked up.
gym.Env._sb3_ext_apply = _apply  # type: ignore[attr-defined]


def apply_to_first(env: VecEnv, function: Callable[..., Any], *arguments: Any) -> Any:
    """``function(first_environment, *arguments)``, in whichever process that lives. A VecEnv without copies gets itself."""
    if isinstance(env.unwrapped, DummyVecEnv | SubprocVecEnv):
        return env.env_method("_sb3_ext_apply", _apply, function, *arguments, indices=0)[0]
    return function(env, *arguments)


def _describe(env: gym.Env) -> list[str]:
    return [layer_name(layer) for layer in env_layers(env)]


def _capture_copy(env: gym.Env, in_worker: bool) -> dict[str, Any]:
    return {
        "layers": [capture_layer(layer) for layer in env_layers(env)],
        "generators": capture_generators() if in_worker else None,
    }


def _restore_layers(layers: Iterable[Any], states: list[dict[str, Any]]) -> set[str]:
    return {saved["name"] for layer, saved in zip(layers, states, strict=True) if not restore_layer(layer, saved)}


def _restore_copy(env: gym.Env, state: dict[str, Any]) -> set[str]:
    missing = _restore_layers(reversed(list(env_layers(env))), state["layers"][::-1])
    if state["generators"] is not None:
        restore_generators(state["generators"])
    return missing


def _restore_monitors(outermost: Any, states: list[dict[str, Any]]) -> None:
    for layer, saved in zip(env_layers(outermost), states, strict=False):
        restore_monitor(layer, saved)


def _capture_copies(base: DummyVecEnv | SubprocVecEnv, after_failure: bool) -> list[dict[str, Any]]:
    if after_failure and "_sb3_ext_copies" in vars(base):
        # A worker that is still expected to answer would send its step, not its state.
        if not getattr(base, "waiting", False):
            with contextlib.suppress(Exception):
                return _capture_copies(base, False)
        return _earlier_copies(base)
    copies = base.env_method("_sb3_ext_apply", _capture_copy, isinstance(base, SubprocVecEnv))
    _remember(base, copies)
    return copies


def _remember(base: VecEnv, copies: list[dict[str, Any]]) -> None:
    vars(base)["_sb3_ext_copies"] = time.monotonic(), copies


def _earlier_copies(base: VecEnv) -> list[dict[str, Any]]:
    """As at the last checkpoint, for environments that no longer answer. Their monitor files have grown since."""
    captured_at, copies = vars(base)["_sb3_ext_copies"]

    def aged(layer: dict[str, Any]) -> dict[str, Any]:
        return layer | (
            {"monitor": (layer["monitor"][0] + time.monotonic() - captured_at, None)} if "monitor" in layer else {}
        )

    return [copy | {"layers": [aged(layer) for layer in copy["layers"]]} for copy in copies]


def capture_env(env: VecEnv, after_failure: bool = False) -> dict[str, Any]:
    """Everything that can be captured.

    :param after_failure: The environments may be broken, and will be reset when the run resumes.
    """
    *wrappers, base = env_layers(env)
    state: dict[str, Any] = {
        "n_envs": env.num_envs,
        "wrappers": [capture_layer(wrapper) for wrapper in wrappers],
        "copies": [],
    }
    if isinstance(base, DummyVecEnv | SubprocVecEnv):
        state["copies"] = _capture_copies(base, after_failure)
        state["pending_reset"] = base._seeds, base._options
    else:
        state["wrappers"].append(capture_layer(base))
    return state


def restore_env(env: VecEnv, state: dict[str, Any]) -> list[str]:
    """Put a newly built environment into a captured state, and name the layers whose state is not all there.

    No file is touched: ``restore_records`` does that.
    """
    *wrappers, base = env_layers(env)
    has_copies = isinstance(base, DummyVecEnv | SubprocVecEnv)
    outer = wrappers if has_copies else [*wrappers, base]
    built = [[layer_name(layer) for layer in outer], *(base.env_method("_sb3_ext_apply", _describe) if has_copies else [])]
    saved = [[layer["name"] for layer in layers] for layers in (state["wrappers"], *(c["layers"] for c in state["copies"]))]
    if (env.num_envs, built) != (state["n_envs"], saved):
        raise CheckpointError(
            f"The run had {state['n_envs']} environments built as {saved[:2]}, but these are {env.num_envs} built as "
            f"{built[:2]}. Resume with the same environment, or warm-start on a changed one."
        )
    env.reset()
    missing = _restore_layers(outer, state["wrappers"])
    for index, copy in enumerate(state["copies"]):
        missing |= base.env_method("_sb3_ext_apply", _restore_copy, copy, indices=index)[0]
    if has_copies:
        base._seeds, base._options = state["pending_reset"]
        _remember(base, state["copies"])
    return sorted(missing)


def restore_records(env: VecEnv, state: dict[str, Any]) -> None:
    """Take the monitor files back to the checkpoint."""
    _restore_monitors(env, state["wrappers"])
    for index, copy in enumerate(state["copies"]):
        env.unwrapped.env_method("_sb3_ext_apply", _restore_monitors, copy["layers"], indices=index)


def _ignore_signals(env: gym.Env, ignore: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN if ignore else signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_IGN if ignore else signal.SIG_DFL)


def shield_workers(env: VecEnv, shield: bool) -> None:
    """Ctrl-C and schedulers signal every process of a job, and the workers must outlive that to be checkpointed."""
    base = env.unwrapped
    if isinstance(base, SubprocVecEnv) and not base.closed and not base.waiting:
        base.env_method("_sb3_ext_apply", _ignore_signals, shield)
        if shield:
            # If training ends in an exception, the interpreter's exit would wait for ever on the SIGTERM it sends them.
            for process in base.processes:
                atexit.register(process.kill)


def end_stuck_workers(env: VecEnv) -> None:
    """Workers that are in the middle of a step ignore the signal that ends this process, and may never return."""
    base = env.unwrapped
    if isinstance(base, SubprocVecEnv) and base.waiting:
        for process in base.processes:
            process.kill()
        base.closed = True
