"""The one way in which a setting of an existing model changes.

``load``, its ``custom_objects``, ``warm_start``, the Zoo's ``-i`` and assignment to an attribute all end in ``_override``.
"""

import difflib
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

import torch as th
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import FloatSchedule

from sb3_ext.common.arguments import constructor_parameters, plain_numbers, refuse_unknown, require_count
from sb3_ext.common.normalization import normalizes_observations
from sb3_ext.common.patching import shadowed
from sb3_ext.common.saved_models import ModelPath, model_file, pickled_names, read_saved_attributes, same_setting

SelfAdjustable = TypeVar("SelfAdjustable", bound="Adjustable")

# Arguments that are objects which the model holds, or instructions to its constructor.
_NOT_SETTINGS = {"policy", "env", "device", "_init_setup_model"}


def _attribute(name: str) -> str:
    return "_stats_window_size" if name == "stats_window_size" else name


def _plain(name: str, value: Any) -> Any:
    if not name.endswith("_kwargs") or value is None:
        return plain_numbers(value)
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a dict, got {value!r}. Only the Zoo's files take it as text.")
    # A copy, since SB3 writes into it.
    return plain_numbers(dict(value))


def _cleaned(name: str, value: Any) -> Any:
    return _plain(name, {} if value is None and name.endswith("_kwargs") else value)


def _is_unchanged(given: Any, kept: Any) -> bool:
    # SB3 adds entries of its own to policy_kwargs.
    return same_setting(kept | (given or {}) if isinstance(kept, dict) else given, kept)


def refuse_changes(overrides: dict[str, Any], kept: dict[str, Any], fixed: Iterable[str]) -> None:
    """Raise if one of the ``fixed`` settings would get another value than it has in ``kept``."""
    for name in sorted(overrides.keys() & set(fixed)):
        if not _is_unchanged(overrides[name], kept.get(name)):
            raise ValueError(
                f"{name} cannot change, because the model was built with {name}={kept.get(name)!r}. "
                f"Got {overrides[name]!r}: leave it out, or train a new model."
            )


class Adjustable(BaseAlgorithm):
    """A new value for an argument of the constructor either takes effect or is refused by name.

    A subclass checks its settings in ``_check_settings``. One that derives state from a setting, instead of reading it
    when it is needed, extends ``_apply_overrides``.
    """

    # Arguments that shape the networks, and so cannot change.
    _fixed_at_load: ClassVar[tuple[str, ...]] = ("policy_kwargs",)
    # Arguments that a buffer is built with, which ``load`` can change and assignment cannot.
    _only_at_load: ClassVar[tuple[str, ...]] = ()
    # Whether the policy was trained on observations that ``VecNormalize`` had changed.
    _expects_normalized_obs = False

    @classmethod
    def _fixed_settings(cls) -> set[str]:
        return {*cls._fixed_at_load, "use_sde", "use_rms_prop", "rms_prop_eps", "zero_policy"} & cls._settings()

    @classmethod
    def _settings(cls) -> set[str]:
        return constructor_parameters(cls).keys() - _NOT_SETTINGS

    @classmethod
    def _settings_of(cls, attributes: dict[str, Any]) -> dict[str, Any]:
        """The settings among a model's attributes, by the names of the constructor's arguments."""
        found = {name: attributes[_attribute(name)] for name in cls._settings() if _attribute(name) in attributes}
        if "use_rms_prop" in cls._settings():
            # A2C keeps these two only in the form of its optimiser.
            given = attributes.get("policy_kwargs", {})
            found["use_rms_prop"] = given.get("optimizer_class") is th.optim.RMSprop
            found["rms_prop_eps"] = (given.get("optimizer_kwargs") or {}).get("eps", 1e-5)
        return found

    @classmethod
    def _migrate(cls, path: ModelPath, saved: dict[str, Any]) -> dict[str, Any]:
        """The attributes that a saved model lacks, or that replace its own. Raises if this class cannot load it."""
        return {}

    @classmethod
    def _applied_after_build(cls) -> set[str]:
        """Settings whose saved values decide which weights are in the file, so that ``load`` must build with those."""
        return set()

    def _check_settings(self) -> None:
        """Raise a ``ValueError`` that names a setting without meaning. The networks may not exist yet."""

    def _setup_model(self) -> None:
        with shadowed(self, _building=True), self._building_policy():
            self._check_settings()
            super()._setup_model()  # type: ignore[safe-super]

    @contextmanager
    def _building_policy(self) -> Iterator[None]:
        """Policies pass their arguments on in many ways, so only the error tells which one none of them took."""
        try:
            yield
        except TypeError as error:
            unknown = [name for name in self.policy_kwargs if f"unexpected keyword argument {name!r}" in str(error)]
            known = constructor_parameters(self.policy_class).keys() - {"observation_space", "action_space", "lr_schedule"}
            refuse_unknown(unknown, known, "policy_kwargs")
            raise

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "policy_class" and isinstance(value, th.nn.Module):
            raise ValueError(f"policy must be a name or a class, such as {type(value).__name__}, not a built policy.")
        if name not in constructor_parameters(type(self)) or name in _NOT_SETTINGS:
            super().__setattr__(name, value)
        elif "policy" in vars(self) and "_building" not in vars(self):
            value = _cleaned(name, value)
            if name in self._only_at_load and not same_setting(value, getattr(self, name)):
                raise ValueError(f"{name} cannot change once the buffer exists. Save the model, and pass {name} to load.")
            self._override({name: value})
        else:
            super().__setattr__(name, _plain(name, value))

    def _override(self, overrides: dict[str, Any], previous: dict[str, Any] | None = None) -> None:
        """Give settings new values. If one is refused, all stay as they were.

        :param previous: The settings before, if the model has already been built with the new ones.
        """
        attributes, fixed = dict(vars(self)), self._fixed_settings()
        previous = self._settings_of(attributes) if previous is None else previous
        refuse_changes(overrides, previous, fixed)
        overrides = {name: value for name, value in overrides.items() if name not in fixed}
        try:
            with shadowed(self, _building=True):
                for name, value in overrides.items():
                    setattr(self, _attribute(name), value)
                self._check_settings()
                self._apply_overrides({name: previous.get(name) for name in overrides})
        except Exception:
            vars(self).clear()
            vars(self).update(attributes)
            raise

    def _apply_overrides(self, previous: dict[str, Any]) -> None:
        """Bring up to date whatever was derived from the settings that have just been given.

        :param previous: The earlier value of each of them, which may equal the new one.
        """
        if "learning_rate" in previous:
            self._setup_lr_schedule()
        if "seed" in previous:
            self.set_random_seed(self.seed)
        if "stats_window_size" in previous:
            require_count("stats_window_size", self._stats_window_size)
            for name in ("ep_info_buffer", "ep_success_buffer"):
                if getattr(self, name) is not None:
                    setattr(self, name, deque(getattr(self, name), self._stats_window_size))
        normalizer, attributes = self._vec_normalize_env, vars(self)
        if "gamma" in previous and normalizer is not None and normalizer.gamma == previous["gamma"]:
            normalizer.gamma = attributes["gamma"]
        # These two are ARS's.
        if "delta_std" in previous:
            self.delta_std_schedule = FloatSchedule(attributes["delta_std"])
        if previous.keys() & {"n_delta", "n_top"}:
            self.pop_size = 2 * attributes["n_delta"]
            self.n_top = min(attributes["n_top"] or attributes["n_delta"], attributes["n_delta"])

    @classmethod
    def load(
        cls: type[SelfAdjustable],
        path: ModelPath,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> SelfAdjustable:
        """As in SB3, but each keyword argument, and each setting in ``custom_objects``, takes effect or is refused by name."""
        refuse_unknown(kwargs, cls._settings(), cls.__name__)
        path = model_file(path)
        custom_objects, pickled = custom_objects or {}, pickled_names(path)
        # What is not a plain setting may be there to stand in for an object that can no longer be unpickled.
        stand_ins = {name: value for name, value in custom_objects.items() if name in pickled or name not in cls._settings()}
        saved = read_saved_attributes(path, stand_ins)
        _refuse_misspelt(stand_ins.keys() - saved.keys(), cls)
        migrated = cls._migrate(path, saved)
        given = {name: value for name, value in custom_objects.items() if name in cls._settings()} | kwargs
        overrides = {name: _cleaned(name, value) for name, value in given.items()}
        previous, fixed = cls._settings_of(saved | migrated), cls._fixed_settings()
        refuse_changes(overrides, previous, fixed)
        early = {_attribute(name): overrides[name] for name in overrides.keys() - fixed - cls._applied_after_build()}
        early["_loading"] = True
        try:
            # SB3 refuses a keyword argument that differs from the saved policy_kwargs, unless those are replaced too.
            model = super().load(path, env, device, stand_ins | migrated, print_system_info, force_reset, **migrated | early)
        except RuntimeError as error:
            if (replaced := stand_ins.keys() & fixed) and "state_dict" in str(error):
                raise ValueError(f"{min(replaced)} in custom_objects does not fit the saved networks: {error}") from error
            raise
        del vars(model)["_loading"]
        if overrides:
            model._override(overrides, previous)
        model._warn_of_raw_observations()
        return model

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._warn_of_raw_observations()

    def _warn_of_raw_observations(self) -> None:
        if self._expects_normalized_obs and self.env is not None and not normalizes_observations(self._vec_normalize_env):
            warnings.warn(
                "This policy was trained on normalised observations, but the environment gives raw ones. Wrap it with "
                "VecNormalize.load and the statistics that were saved with the model.",
                stacklevel=3,
            )


def _refuse_misspelt(names: Iterable[str], cls: type[Adjustable]) -> None:
    """One ``custom_objects`` often serves several algorithms, as the Zoo's does, so other unknown names are let pass."""
    elsewhere = {"lr_schedule", "replay_buffer", "rollout_buffer"}.union(*map(constructor_parameters, (PPO, DQN, SAC)))
    for name in set(names) - elsewhere:
        if difflib.get_close_matches(name, cls._settings(), cutoff=0.85):
            refuse_unknown([name], cls._settings(), cls.__name__)
