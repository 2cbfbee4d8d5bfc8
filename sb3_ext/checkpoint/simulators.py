"""The state that simulators keep outside a task's plain attributes. None of their packages is imported until it is in use."""

import copy
import io
import numbers
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from sb3_ext.checkpoint.plain import is_plain

# Tasks read these before they step, and MuJoCo leaves them one substep behind the state that would recompute them.
_LAGGING_FIELDS = (
    *("xpos", "xquat", "xmat", "xipos", "ximat", "site_xpos", "site_xmat", "geom_xpos", "geom_xmat", "subtree_com"),
    *("sensordata", "qacc", "cvel", "cinert", "cfrc_ext", "actuator_force", "qfrc_actuator"),
)
# Parts of a MuJoCo model that no task of DeepMind's suite changes, and that are large.
_ASSETS = ("_", "tex_", "mesh_", "skin_", "bvh_")


def capture_physics(model: Any, data: Any) -> dict[str, np.ndarray]:
    import mujoco

    signature = mujoco.mjtState.mjSTATE_INTEGRATION
    integration = np.empty(mujoco.mj_stateSize(model, signature))
    mujoco.mj_getState(model, data, integration, signature)
    return {"integration": integration} | {name: getattr(data, name).copy() for name in _LAGGING_FIELDS}


def restore_physics(model: Any, data: Any, state: dict[str, np.ndarray]) -> None:
    import mujoco

    mujoco.mj_setState(model, data, state["integration"], mujoco.mjtState.mjSTATE_INTEGRATION)
    for name in state.keys() - {"integration"}:
        getattr(data, name)[:] = state[name]


def _capture_dm_control(task: Any) -> dict[str, Any] | None:
    """Not of a composer's environment, which builds its model anew for each episode, nor beneath dm_control's wrappers."""
    env = task._env
    if type(env).__module__ != "dm_control.rl.control" or not is_plain(vars(env.task)):
        return None
    model = env.physics.model.ptr
    # A reset moves the target within the model.
    fields = {name: getattr(model, name) for name in dir(model) if not name.startswith(_ASSETS)}
    return {
        "model": {name: array.copy() for name, array in fields.items() if isinstance(array, np.ndarray)},
        "physics": capture_physics(model, env.physics.data.ptr),
        "task": vars(env.task),
        "clock": (env._step_count, env._reset_next_step),
    }


def _restore_dm_control(task: Any, state: dict[str, Any]) -> bool:
    import mujoco

    env = task._env
    model, data = env.physics.model.ptr, env.physics.data.ptr
    for name, array in state["model"].items():
        getattr(model, name)[...] = array
    restore_physics(model, data, state["physics"])
    # Each of its steps ends with the first half of the next.
    mujoco.mj_step1(model, data)
    vars(env.task).update(state["task"])
    env._step_count, env._reset_next_step = state["clock"]
    return True


def _capture_highway(task: Any) -> bytes | None:
    """The scene is Python objects that refer to one another, and to the task."""

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> str | None:
            return "task" if value is task else None

    links = ("viewer", "_record_video_wrapper", "spec", "render_mode")
    try:
        Pickler(file := io.BytesIO()).dump({name: value for name, value in vars(task).items() if name not in links})
    except (TypeError, pickle.PicklingError):
        # Observations that are pictures hold a window.
        return None
    return file.getvalue()


def _restore_highway(task: Any, state: bytes) -> bool:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, _: Any) -> Any:
            return task

    vars(task).update(Unpickler(io.BytesIO(state)).load())
    return True


class _Journal:
    """Notes a lander's episode, since Box2D's solver keeps state that cannot be read. Each reset builds a new world."""

    def __init__(self, task: Any) -> None:
        self.task, self.generator, self.actions = task, None, list[Any]()
        vars(task).update(_sb3_ext_journal=self, reset=self.reset, step=self.step)
        # A new run has been reset already. A copy is a new task, and tells whether that is all that has happened.
        if task.lander is not None and task.np_random_seed >= 0:
            (twin := copy.deepcopy(task)).reset(seed=task.np_random_seed)
            if twin.np_random.bit_generator.state == task.np_random.bit_generator.state:
                self.generator = np.random.default_rng(task.np_random_seed)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        generator = copy.deepcopy(self.task.np_random) if seed is None else np.random.default_rng(seed)
        result = type(self.task).reset(self.task, seed=seed, options=options)
        self.generator, self.actions = generator, []
        return result

    def step(self, action: Any) -> Any:
        result = type(self.task).step(self.task, action)
        self.actions.append(copy.copy(action))
        return result


def _journal(task: Any) -> _Journal:
    return vars(task).get("_sb3_ext_journal") or _Journal(task)


def _lander_pose(task: Any) -> list[float]:
    return [*task.lander.position, task.lander.angle]


def _capture_lander(task: Any) -> dict[str, Any] | None:
    journal = _journal(task)
    state = {"attributes": {name: v for name, v in vars(task).items() if isinstance(v, numbers.Real | np.random.Generator)}}
    if task.lander is None:
        return state
    episode = {"generator": journal.generator, "actions": list(journal.actions), "pose": _lander_pose(task)}
    return None if journal.generator is None else state | {"episode": episode}


def _restore_lander(task: Any, state: dict[str, Any]) -> bool:
    """By playing the episode again. It ends elsewhere if a setting, such as the wind, was changed in its course."""
    _journal(task)
    vars(task).update(state["attributes"])
    if (episode := state.get("episode")) is None:
        return True
    task._np_random = episode["generator"]
    task.reset()
    for action in episode["actions"]:
        task.step(action)
    return _lander_pose(task) == episode["pose"]


class Simulator(NamedTuple):
    """``capture`` gives None where it cannot have the whole state, and ``restore`` tells whether it has come back whole."""

    capture: Callable[[Any], Any]
    restore: Callable[[Any, Any], bool]


def simulator_of(layer: Any) -> Simulator | None:
    names = [f"{cls.__module__}.{cls.__name__}" for cls in type(layer).__mro__]
    if "highway_env.envs.common.abstract.AbstractEnv" in names:
        return Simulator(_capture_highway, _restore_highway)
    # Not their subclasses, which may keep more.
    return {
        "shimmy.dm_control_compatibility.DmControlCompatibilityV0": Simulator(_capture_dm_control, _restore_dm_control),
        "gymnasium.envs.box2d.lunar_lander.LunarLander": Simulator(_capture_lander, _restore_lander),
    }.get(names[0])
