"""The base of every algorithm here: saved models carry a format version, and overrides at load are checked."""

import zipfile
from collections.abc import Iterable
from typing import Any, ClassVar, TypeVar

import torch as th
from stable_baselines3.common.save_util import json_to_data, open_path
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import FloatSchedule

from sb3_ext.common.arguments import constructor_parameters, refuse_unknown
from sb3_ext.common.safeguards import ModelPath, Safeguards
from sb3_ext.common.schedules import make_schedule

MODEL_FORMAT = 2

SelfExt = TypeVar("SelfExt", bound="ExtAlgorithm")


def read_saved_attributes(path: ModelPath, custom_objects: dict[str, Any] | None = None) -> dict[str, Any]:
    """The attributes in a saved model, without building it."""
    file = open_path(path, "r", suffix="zip")
    try:
        with zipfile.ZipFile(file) as archive:
            return json_to_data(archive.read("data").decode(), custom_objects)
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"{path} is not a saved model, or is damaged: {error}") from error
    finally:
        if file is not path:
            file.close()


def same_setting(first: Any, second: Any) -> bool:
    """Equality up to what saving does: tuples come back as lists."""
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(same_setting, first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same_setting(value, second[key]) for key, value in first.items())
    return bool(first == second)


def migrated_settings(cls: type, saved: dict[str, Any]) -> dict[str, Any]:
    """The settings that a model in an older format lacks."""
    changes = getattr(cls, "_before_format", {}).items()
    return {
        name: value for version, old in changes if saved.get("_sb3_ext_format", 1) < version for name, value in old.items()
    }


def check_overrides(cls: type, overrides: dict[str, Any], saved: dict[str, Any], fixed: Iterable[str]) -> None:
    """Refuse, by name, an override that is misspelt or that cannot take effect on trained networks."""
    refuse_unknown(overrides, constructor_parameters(cls).keys() - {"policy", "_init_setup_model"}, cls.__name__)
    saved = saved | migrated_settings(cls, saved)
    for name in overrides.keys() & set(fixed):
        given, kept = overrides[name], saved.get(name)
        if isinstance(kept, dict):
            # SB3 adds entries of its own to policy_kwargs.
            given = kept | (given or {})
        if not same_setting(given, kept):
            raise ValueError(
                f"{name} cannot change at load, because the saved networks were built with {name}={kept!r}. "
                f"Got {overrides[name]!r}: leave it out, or train a new model."
            )


class ExtAlgorithm(Safeguards):
    """Listed before the SB3 base class of each algorithm in this package."""

    # Arguments that shape the networks, and so cannot be overridden at load.
    _fixed_at_load: ClassVar[tuple[str, ...]] = ("policy_kwargs",)
    # For each format, the settings that it brought in, with the values that keep an older model as it was.
    _before_format: ClassVar[dict[int, dict[str, Any]]] = {}

    def _setup_lr_schedule(self) -> None:
        self.lr_schedule = FloatSchedule(make_schedule(self.learning_rate, "learning_rate"))

    def _now(self, name: str) -> float:
        """The present value of a setting that takes a schedule."""
        return make_schedule(getattr(self, name), name)(self._current_progress_remaining)

    def _share_with_policy(self, *names: str) -> None:
        """Pass on arguments of the algorithm that shape its networks."""
        for name in names:
            if self.policy_kwargs.get(name, getattr(self, name)) != getattr(self, name):
                raise ValueError(f"Give {name} to {type(self).__name__} itself, not in policy_kwargs.")
        self.policy_kwargs = self.policy_kwargs | {name: getattr(self, name) for name in names}

    def save(self, path: ModelPath, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        self._sb3_ext_format = MODEL_FORMAT
        self._sb3_ext_class = next(cls.__name__ for cls in type(self).__mro__ if cls.__module__.startswith("sb3_ext."))
        super().save(path, exclude, include)

    @classmethod
    def load(
        cls: type[SelfExt],
        path: ModelPath,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> SelfExt:
        """As in SB3, but each keyword argument either takes effect or is refused by name."""
        saved = read_saved_attributes(path, custom_objects)
        if "_sb3_ext_format" not in saved:
            raise ValueError(f"{path} was not saved by sb3-ext: load it with the class that saved it, not {cls.__name__}.")
        if saved["_sb3_ext_format"] > MODEL_FORMAT:
            raise ValueError(f"{path} has model format {saved['_sb3_ext_format']}: upgrade sb3-ext to load it.")
        check_overrides(cls, kwargs, saved, cls._fixed_at_load)
        overrides = migrated_settings(cls, saved) | {
            name: value for name, value in kwargs.items() if name not in cls._fixed_at_load
        }
        return super().load(path, env, device, custom_objects, print_system_info, force_reset, **overrides)
