"""Takes a trained model, ours or stock, into a new run."""

import copy
import inspect
import io
import json
import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import load_from_pkl
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_ext._registry import ALGORITHMS
from sb3_ext.checkpoint.model_state import capture_buffer, restore_buffer, take_out_arrays
from sb3_ext.checkpoint.store import Checkpoint, CheckpointStore
from sb3_ext.common.normalization import require_statistics, was_normalized
from sb3_ext.common.safeguards import safeguarded
from sb3_ext.common.saved_models import read_saved_attributes, saved_class
from sb3_ext.common.spaces import map_parts

Model = TypeVar("Model", bound=BaseAlgorithm)
_ADVICE = (
    "Put vecnormalize.pkl beside the model, or give its path as vec_normalize. "
    "If it saw raw observations, pass vec_normalize=False."
)


def warm_start(
    algorithm: type[Model],
    path: str | Path,
    env: GymEnv | str,
    replay_buffer: str | Path | bool = True,
    vec_normalize: str | Path | bool = True,
    **overrides: Any,
) -> Model:
    """Load a model so that ``learn`` builds on it.

    It keeps its entropy coefficient, skips the random warm-up, waits for data before it trains, and holds epsilon at
    its final value. Schedules run over the steps of the next ``learn``, whether or not that resets the step counter.
    A file that ``BC`` saved gives a new model of ``algorithm`` that acts as the clone does.

    :param replay_buffer: Its file, or a run's checkpoint; True to take the one saved with the model, if there is one; False
        for none. A model-based algorithm otherwise takes the steps in the newest checkpoint of the model's run.
    :param vec_normalize: The same for the ``VecNormalize`` statistics. ``env`` is wrapped if it has to be. A model that
        needs them is refused if they are missing, unless this is False.
    :param overrides: New values for the constructor's arguments, such as ``clip_range=0.1`` to keep PPO close to what
        it knows. Each takes effect or is refused by name.
    :param algorithm: The class to load, ours or stock.
    :param path: The saved model.
    """
    env = maybe_make_env(env, 0)
    statistics: Any = saved_statistics(path) if vec_normalize is True else vec_normalize and load_from_pkl(vec_normalize)
    if statistics:
        env = _with_statistics(algorithm._wrap_env(env), statistics)
    if vec_normalize is not False:
        at_hand = unwrap_vec_normalize(env) if isinstance(env, VecEnv) else None
        saved = read_saved_attributes(path, overrides.get("custom_objects"))
        if at_hand is None or was_normalized(saved):
            require_statistics(saved, at_hand or statistics, _ADVICE)
    clone = ALGORITHMS["bc"]
    if saved_class(path) == clone.class_name and not issubclass(algorithm, clone.cls):
        # DAC and GAIL take the demonstrations too, and get them from the clone.
        given = {"demonstrations": overrides.pop("demonstrations")} if "demonstrations" in overrides else {}
        return clone.cls.load(path, env if statistics else _raw(algorithm, env), **given).start(algorithm, env, **overrides)
    model = safeguarded(algorithm).load(path, env, **overrides)
    model._restarts_schedules = True
    if model._clone_guard is not None:
        # The task may have changed, so it is held to what it does now, and judged anew.
        model._clone_guard = {"unit": model._clone_guard["unit"]}
    if isinstance(model, OffPolicyAlgorithm) and replay_buffer:
        found = saved_beside(path, "replay_buffer") or _run_steps(model, path) if replay_buffer is True else replay_buffer
        if found:
            _load_buffer(model, Path(found))
    return model


def _raw(algorithm: type[BaseAlgorithm], env: GymEnv) -> VecEnv:
    """Beneath any normalisation, for a clone that was trained without."""
    wrapped = algorithm._wrap_env(env)
    normalizer = unwrap_vec_normalize(wrapped)
    return wrapped if normalizer is None else normalizer.venv


def fixed_at_load(algorithm: type[BaseAlgorithm]) -> tuple[str, ...]:
    """The arguments that a saved model cannot change."""
    return tuple(sorted(safeguarded(algorithm)._fixed_settings()))


def model_places(model_path: str | Path) -> list[Path]:
    """The model's file as it was named and, if that is a link, where it really lies."""
    path = Path(model_path)
    path = path if path.suffix == ".zip" or path.is_file() else path.with_name(f"{path.name}.zip")
    return [path, path.resolve()] if path.is_symlink() else [path]


def saved_beside(model_path: str | Path, kind: str) -> Path | None:
    """The "replay_buffer" or "vecnormalize" file that the Zoo or ``CheckpointCallback`` saved with a model."""
    places = model_places(model_path)
    found = next((file for place in places for file in _candidates(place, kind) if file.is_file()), None)
    if (
        found
        and found.name == "vecnormalize.pkl"
        and places[-1].stem == "best_model"
        and found.with_name("args.yml").is_file()
    ):
        warnings.warn(f"{model_path} has no statistics of its own, so those of its run's last save are used.", stacklevel=2)
    return found


def _candidates(model_path: Path, kind: str) -> list[Path]:
    folder, name = model_path.parent, model_path.name.removesuffix(".zip")
    if early := re.fullmatch(r"(.+)_(\d+_steps)", name):
        # The run's final files belong to a later model than this one.
        return [folder / f"{early[1]}_{kind}_{early[2]}.pkl"]
    zoo_configs = sorted(folder.glob("*/args.yml")) if name == "best_model" else [folder / name / "args.yml"]
    of_run = [config.with_name(f"{kind}.pkl") for config in zoo_configs]
    found = [folder / f"{name}_{kind}.pkl", folder / f"{kind}.pkl", *of_run]
    # The Hugging Face Hub and SB3's examples use this name. It is so common that the file may be another model's.
    hubs = folder / "vec_normalize.pkl"
    is_own = kind == "vecnormalize" and hubs.is_file() and was_normalized(read_saved_attributes(model_path)) is not False
    return found + [hubs] * is_own


def saved_statistics(model_path: str | Path) -> Any:
    """The ``VecNormalize`` that was saved with a model. Otherwise None, or False if its Zoo run's settings name none."""
    if file := saved_beside(model_path, "vecnormalize"):
        return load_from_pkl(file)
    settings = [file.with_name("config.yml") for file in model_places(model_path)[-1].parent.glob("*/args.yml")]
    is_raw = settings and all(file.is_file() and not re.search(rb"\bnormalize\b", file.read_bytes()) for file in settings)
    return False if is_raw else None


def _with_statistics(env: VecEnv, saved: VecNormalize) -> VecEnv:
    normalizer = unwrap_vec_normalize(env)
    if normalizer is None:
        saved.set_venv(env)
        return saved
    if saved.norm_obs != normalizer.norm_obs:
        raise ValueError(f"norm_obs cannot change: the model was trained with norm_obs={saved.norm_obs}.")
    vars(normalizer).update({name: value for name, value in vars(saved).items() if name in ("obs_rms", "ret_rms")})
    return env


def _run_steps(model: OffPolicyAlgorithm, model_path: str | Path) -> Path | None:
    """Only for a model that notices if the task has changed, as those do that can keep their steps in their own file."""
    if "with_steps" not in inspect.signature(model.save).parameters or model.replay_buffer.size() > 0:  # type: ignore[union-attr]
        return None
    return next(reversed(CheckpointStore(model_places(model_path)[-1].parent).paths()), None)


def _buffer_in(path: Path, like: Any) -> io.BytesIO:
    """A checkpoint's replay buffer, as ``save_replay_buffer`` would have written it."""
    with zipfile.ZipFile(path) as archive:
        checkpoint = Checkpoint(path, json.loads(archive.read("manifest.json")), archive.read("model.zip"), ())
    state, saved = checkpoint.state()["buffer"], read_saved_attributes(io.BytesIO(checkpoint.model))
    buffer = copy.copy(like)
    size = state["others"]["buffer_size"], state["others"]["n_envs"]
    for name in capture_buffer(like)["rows"]:
        setattr(buffer, name, map_parts(lambda part: np.zeros((*size, *part.shape[2:]), part.dtype), getattr(like, name)))
    buffer.buffer_size, buffer.observation_space, buffer.action_space = (
        size[0],
        saved["observation_space"],
        saved["action_space"],
    )
    restore_buffer(buffer, state)
    checkpoint.fill(take_out_arrays(capture_buffer(buffer)))
    return io.BytesIO(pickle.dumps(buffer))


def _load_buffer(model: OffPolicyAlgorithm, path: Path) -> None:
    wanted = model.replay_buffer
    model.load_replay_buffer(_buffer_in(path, wanted) if path.suffix == ".ckpt" else path)
    for name in ("n_envs", "buffer_size", "optimize_memory_usage"):
        if getattr(model.replay_buffer, name) != getattr(wanted, name):
            raise ValueError(
                f"{name} differs from that of the saved replay buffer, {path}. Keep {name} as it was, or go on without "
                "the buffer: pass replay_buffer=False, or move the model away from it."
            )
