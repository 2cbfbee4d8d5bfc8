"""The state of one layer of an environment: a wrapper, a vectorised wrapper or the task itself."""

import os
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnvWrapper, VecMonitor

from sb3_ext.checkpoint.array_views import is_mujoco_object, mark_views, set_attributes
from sb3_ext.checkpoint.plain import fingerprint, has_protocol, is_plain
from sb3_ext.checkpoint.simulators import capture_physics, restore_physics, simulator_of

# Tasks known to keep all their state in attributes. Any other may hold a handle to a simulator that looks like a number.
_KNOWN_TASKS = (
    "gymnasium.envs.classic_control.",
    "gymnasium.envs.mujoco.",
    "gymnasium.envs.toy_text.",
    "stable_baselines3.common.envs.",
    "sb3_ext.envs.",
)
# Links, configuration and rendering: rebuilt with the environment, never part of its state.
_NOT_STATE = {
    *("env", "venv", "spec", "_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs", "class_attributes"),
    *("metadata", "_metadata", "render_mode", "fullpath", "results_writer", "t_start"),
    *("screen", "clock", "surf", "window", "window_surface", "mujoco_renderer"),
}


def layer_name(layer: Any) -> str:
    # Importing the Zoo swaps TimeLimit for its own subclass.
    return type(layer).__name__.removeprefix("Patched")


def _is_mujoco(layer: Any) -> bool:
    return type(vars(layer).get("data")).__name__ == "MjData" and "model" in vars(layer)


def _callables(layer: Any) -> str:
    return fingerprint(value for name, value in vars(layer).items() if callable(value) and name not in _NOT_STATE)


def capture_layer(layer: Any) -> dict[str, Any]:
    """The layer's state; ``exact`` tells whether that is all of it."""
    state: dict[str, Any] = {"name": layer_name(layer), "attributes": {}}
    if has_protocol(layer):
        if isinstance(layer, gym.Env):
            state["attributes"] = {name: value for name, value in vars(layer).items() if name.startswith("_np_random")}
        return state | {"exact": True, "own": layer.get_checkpoint_state()}
    if (simulator := simulator_of(layer)) is not None:
        captured = simulator.capture(layer)
        return state | {"exact": captured is not None, "simulator": captured}
    is_known = any(f"{cls.__module__}.".startswith(_KNOWN_TASKS) for cls in type(layer).__mro__)
    if not is_known and not isinstance(layer, gym.Wrapper | VecEnvWrapper):
        return state | {"exact": False}

    # MuJoCo's own objects, such as ``data.body("torso")``, are windows on the physics.
    attributes = {
        name: value
        for name, value in vars(layer).items()
        if name not in _NOT_STATE and not callable(value) and not is_mujoco_object(value)
    }
    if _is_mujoco(layer):
        state["physics"] = capture_physics(layer.model, layer.data)
    if isinstance(layer, Monitor | VecMonitor):
        writer = layer.results_writer
        state["monitor"] = time.time() - layer.t_start, writer and Path(writer.file_handler.name).read_bytes()
    state["attributes"] = mark_views(layer, {name: value for name, value in attributes.items() if is_plain(value)})
    return state | {"exact": len(state["attributes"]) == len(attributes), "callables": _callables(layer)}


def restore_layer(layer: Any, state: dict[str, Any]) -> bool:
    """Returns whether the layer is now exactly as it was."""
    set_attributes(layer, state["attributes"])
    if "own" in state:
        layer.set_checkpoint_state(state["own"])
    if "physics" in state:
        restore_physics(layer.model, layer.data, state["physics"])
    if state.get("simulator") is not None and (simulator := simulator_of(layer)) is not None:
        return simulator.restore(layer, state["simulator"])
    return state["exact"] and ("callables" not in state or state["callables"] == _callables(layer))


def restore_monitor(layer: Any, state: dict[str, Any]) -> None:
    """If the layer is a monitor, put back its clock and its file. The file stays as it is if it could not be read then."""
    if "monitor" not in state:
        return
    elapsed, rows = state["monitor"]
    layer.t_start = time.time() - elapsed
    if layer.results_writer is not None:
        file = layer.results_writer.file_handler
        file.seek(0, os.SEEK_END)
        if rows is not None:
            # Building the environment has emptied the file, or it holds episodes from after the checkpoint.
            file.seek(0)
            file.truncate()
            file.buffer.write(rows)
            file.flush()
