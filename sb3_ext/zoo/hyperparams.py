"""Picks a run's entry from a hyperparameter file, and checks it against the algorithm's constructor."""

import typing
from types import UnionType
from typing import Any

from sb3_ext._registry import HYPERPARAMS_FOLDER
from sb3_ext.common.arguments import constructor_parameters, refuse_unknown
from sb3_ext.common.yaml_files import number, read_mapping, whole_number
from sb3_ext.zoo.stock_extras import extra_keys

# Keys that the Zoo itself consumes.
_ZOO_COUNTS = ("n_timesteps", "n_envs", "frame_stack")
_ZOO_OTHERS = (
    *("normalize", "env_wrapper", "vec_env_wrapper", "callback"),
    *("env_kwargs", "monitor_kwargs", "noise_type", "noise_std"),
)
# The Zoo passes these from its own flags.
_FROM_FLAGS = {"env", "seed", "verbose", "device", "tensorboard_log", "_init_setup_model"}


def locate(config: str) -> str:
    """The path of ``shipped:NAME``, a recipe that comes with the package. Any other config is left as it is."""
    if not config.startswith("shipped:"):
        return config
    recipes = {f"shipped:{path.stem}": path for path in (HYPERPARAMS_FOLDER / "recipes").glob("*.yml")}
    refuse_unknown([config], recipes, "sb3-ext")
    return str(recipes[config])


def read_entry(path: str, env_id: str, is_atari: bool) -> tuple[str, dict[str, Any]]:
    """The name and the content of the environment's entry, else of "atari" for such a game, else of "default"."""
    entries = read_mapping(path, used=())
    name = env_id if env_id in entries else "atari" if is_atari else "default"
    # Falling back to the default would hide that the entry meant for this run is not being read.
    for key in entries.keys() - {name}:
        if name != env_id and str(key).strip().lower() == env_id.lower():
            raise ValueError(f"{path} has an entry {key!r}, but the environment is spelt {env_id!r}.")
    entry = read_mapping(path, used=(name,)).get(name)
    if not isinstance(entry, dict):
        raise ValueError(f"{path} has no hyperparameters under {env_id!r} or {name!r}.")
    print(f"Loading hyperparameters from: {path} ({name})")
    return name, entry


def checked(hyperparams: dict[str, Any], cls: type) -> dict[str, Any]:
    """Refuse unknown names, and give each number the type that its argument wants."""
    parameters = constructor_parameters(cls)
    refuse_unknown(hyperparams, {*parameters, *_ZOO_COUNTS, *_ZOO_OTHERS, *extra_keys(cls)} - _FROM_FLAGS, cls.__name__)
    for name in ("policy", "n_timesteps"):
        if hyperparams.get(name) in (None, ""):
            raise ValueError(f"The hyperparameters must include {name}.")
    annotations = {name: parameter.annotation for name, parameter in parameters.items()} | dict.fromkeys(_ZOO_COUNTS, int)
    return {name: _as_annotated(name, value, annotations.get(name)) for name, value in hyperparams.items()}


def _as_annotated(name: str, value: Any, annotation: Any) -> Any:
    is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
    types = set(typing.get_args(annotation)) if is_union else {annotation}
    if isinstance(value, str | None) and value in (None, "None") and type(None) in types:
        return None
    literals = {kind for kind in types if typing.get_origin(kind) is typing.Literal}
    if isinstance(value, str) and any(value in typing.get_args(kind) for kind in literals):
        return value
    types -= {type(None), *literals}
    if types == {int} or (int in types and float not in types and isinstance(value, float | str)):
        return whole_number(value, name)
    if types == {float}:
        return number(value, name)
    if types == {bool} and value not in (True, False):
        raise ValueError(f"{name} must be true or false, got {value!r}")
    return value
