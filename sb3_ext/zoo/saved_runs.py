"""Reads what the Zoo saved with a model. Like the model, these files can run code when they are loaded."""

import importlib
import warnings
from pathlib import Path
from typing import Any

import yaml
from huggingface_sb3 import EnvironmentName
from rl_zoo3.utils import ALGOS, create_test_env, get_saved_hyperparams
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

from sb3_ext._registry import ALGORITHMS
from sb3_ext.checkpoint.warm_starting import model_places, saved_beside
from sb3_ext.common.arguments import refuse_unknown
from sb3_ext.common.safeguards import safeguarded
from sb3_ext.common.saved_models import read_saved_attributes, saved_class


def saved_flags(params_folder: Path) -> dict[str, Any]:
    """The command-line arguments of the run whose ``args.yml`` is in this folder."""
    return dict(yaml.unsafe_load((params_folder / "args.yml").read_bytes()))


def saved_settings(params_folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """A run's hyperparameters, and the keyword arguments of its environment."""
    hyperparams = dict(get_saved_hyperparams(str(params_folder))[0])
    hyperparams.pop("normalize_kwargs", None)
    return hyperparams, saved_flags(params_folder).get("env_kwargs") or hyperparams.get("env_kwargs") or {}


def params_folder_of(model_path: Path, env_name: str) -> Path | None:
    """The folder with the settings of the Zoo run on this environment that a model belongs to, if there is one."""
    folders = (place.parent / env_name for place in model_places(model_path))
    return next((folder for folder in folders if (folder / "args.yml").is_file()), None)


def _statistics(model_path: Path, params_folder: Path | None, hyperparams: dict[str, Any]) -> Path | None:
    if (own := saved_beside(model_path, "vecnormalize")) is not None:
        return own
    if params_folder is not None and hyperparams.get("normalize") and (params_folder / "vecnormalize.pkl").is_file():
        warnings.warn(f"{model_path} has no statistics of its own, so those of its run's last save are used.", stacklevel=3)
        return params_folder / "vecnormalize.pkl"
    if hyperparams.get("normalize") or read_saved_attributes(model_path).get("_expects_normalized_obs"):
        raise FileNotFoundError(
            f"{model_path} was trained with VecNormalize, but its statistics are missing. Put vecnormalize.pkl beside it."
        )
    return None


def playback_env(model_path: Path, env_id: str, seed: int, **env_kwargs: Any) -> VecEnv:
    """The environment as a model saw it: with its run's arguments, wrappers and frozen statistics, if it has a run."""
    params_folder = params_folder_of(model_path, EnvironmentName(env_id))
    hyperparams, saved_kwargs = ({}, {}) if params_folder is None else saved_settings(params_folder)
    statistics = _statistics(model_path, params_folder, hyperparams)
    env = create_test_env(
        env_id, seed=seed, should_render=False, hyperparams=hyperparams, env_kwargs=saved_kwargs | env_kwargs
    )
    return as_policy_sees(env, statistics, hyperparams)


def as_policy_sees(env: VecEnv, statistics: Path | None, hyperparams: dict[str, Any]) -> VecEnv:
    """Behind these statistics, frozen, and the run's frame stacking."""
    if statistics is not None:
        env = VecNormalize.load(str(statistics), env)
        env.training = env.norm_reward = False
    return VecFrameStack(env, hyperparams["frame_stack"]) if hyperparams.get("frame_stack") else env


def _algorithm(path: Path, name: str | None) -> Any:
    """One of our models says which class it is, whoever holds its name in the Zoo."""
    saved_by = saved_class(path)
    if row := next((row for row in ALGORITHMS.values() if row.class_name == saved_by), None):
        return row.cls
    if name is None:
        raise ValueError(f"{path} is a stock model that does not say which algorithm saved it. Name that with --algo.")
    refuse_unknown([name], ALGOS, "--algo")
    return ALGOS[name]


def _run_settings(path: Path) -> Path | None:
    folders = [path] if path.is_dir() else [place.parent for place in model_places(path)]
    return next((file.parent for folder in folders for file in folder.glob("*/args.yml")), None)


def belongs_to_run(path: Path) -> bool:
    return path.is_dir() or _run_settings(path) is not None


def load_alone(path: Path, algo: str | None) -> BaseAlgorithm:
    """A model without its environment, on the CPU."""
    return safeguarded(_algorithm(path, algo)).load(path, device="cpu")


def find_model(path: Path) -> tuple[Path, dict[str, Any]]:
    """A run's final model, or the one named; and the run's flags. The packages that it named are imported."""
    params_folder = _run_settings(path)
    if params_folder is None or not path.exists():
        raise FileNotFoundError(f"{path} is not a Zoo run's folder, such as logs/sac/Pendulum-v1_1, nor a model in one.")
    model_path = path / f"{params_folder.name}.zip" if path.is_dir() else path
    if not model_path.is_file():
        raise FileNotFoundError(f"{path} has no final model. Finish the run, or name a model in it, such as best_model.zip.")
    flags = saved_flags(params_folder)
    for module in flags.get("gym_packages") or ():
        importlib.import_module(module)
    return model_path, flags


def load_run(path: Path, seed: int, device: str = "auto", to_export: bool = False) -> tuple[BaseAlgorithm, VecEnv]:
    """That model, loaded to act; and its environment."""
    model_path, flags = find_model(path)
    env = playback_env(model_path, flags["env"], seed)
    cls, overrides = _algorithm(model_path, flags["algo"]), {"buffer_size": 1, "seed": seed}
    if to_export and hasattr(cls, "check_export"):
        # Loading with an environment would ask for the user's functions, which an exported file does not hold.
        (model := cls.load(model_path, None, device, custom_objects=overrides)).set_env(env)
        return model, env
    # HER's buffer insists on an environment, and a stock algorithm would allocate its whole buffer.
    return cls.load(model_path, env, device, custom_objects=overrides), env
