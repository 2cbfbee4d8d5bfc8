"""The base of every algorithm here: saved models carry a format version, and settings take schedules."""

import copy
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, ClassVar

import torch as th
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.utils import FloatSchedule

from sb3_ext.common.copying import forget_distributions
from sb3_ext.common.overrides import Adjustable
from sb3_ext.common.patching import is_patch
from sb3_ext.common.reward_unit import RewardTotals, totals_of_old_model
from sb3_ext.common.safeguards import Safeguards
from sb3_ext.common.saved_models import ModelPath, model_file, pickled_names, read_saved_attributes
from sb3_ext.common.schedules import make_schedule

__all__ = ["ExtAlgorithm"]

MODEL_FORMAT = 4


class ExtAlgorithm(Adjustable, Safeguards):
    """What ``ExtOnPolicy`` and ``ExtOffPolicy`` share. An algorithm derives from one of those two."""

    # Numbers and flags that belong with the weights, and that ``set_parameters`` therefore takes over. Bases add theirs.
    _with_weights: ClassVar[tuple[str, ...]] = ("_n_updates", "_reward_totals")

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """The copy shares the logger, which holds open files."""
        memo |= {id(value): value for value in vars(self).values() if isinstance(value, Logger)}
        forget_distributions(self.policy)
        twin = memo[id(self)] = object.__new__(type(self))
        # A method that is patched onto this model, as by ``ResumableCallback``, would go on acting on this model.
        own = {name: value for name, value in vars(self).items() if not is_patch(self, name)}
        # The last rollout has been learned from, and may be held by a callback with all that that has seen.
        own.pop("_rollout", None)
        vars(twin).update(copy.deepcopy(own, memo))
        return twin

    def _setup_lr_schedule(self) -> None:
        self.lr_schedule = FloatSchedule(make_schedule(self.learning_rate, "learning_rate"))

    def _share_with_policy(self, *names: str) -> None:
        """Pass on arguments of the algorithm that shape its networks."""
        for name in names:
            if self.policy_kwargs.get(name, getattr(self, name)) != getattr(self, name):
                raise ValueError(f"Give {name} to {type(self).__name__} itself, not in policy_kwargs.")
        self.policy_kwargs = self.policy_kwargs | {name: getattr(self, name) for name in names}

    def _weights_company(self) -> dict[str, Any]:
        """Those attributes, and the tensors that are learned outside the networks, such as SAC's entropy coefficient."""
        names = {name for cls in type(self).__mro__ for name in vars(cls).get("_with_weights", ()) if hasattr(self, name)}
        loose = {name for name in self._get_torch_save_params()[1] if getattr(self, name).requires_grad}
        return {name: tuple(v) if isinstance(v := getattr(self, name), tuple) else v for name in names | loose}

    def get_parameters(self) -> dict[str, dict]:
        """As in SB3. The dict also carries what ``set_parameters`` needs for training to go on from them."""
        parameters: Any = OrderedDict(super().get_parameters())
        parameters._company = self._weights_company()
        return parameters

    def _present_parameters(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Parameters that an earlier release may have saved, in the shapes of today's networks."""
        return saved

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto") -> None:
        """As in SB3. Training then goes on as after ``load``: no warm-up, cloning or first placing is repeated."""
        given, own = load_path_or_dict, self._weights_company()
        company = getattr(given, "_company", {})
        if not isinstance(given, dict):
            _, given, loose = load_from_zip_file(path := model_file(given), load_data=False, device=device)
            company = read_saved_attributes(path, dict.fromkeys(pickled_names(path))) | (loose or {})
        # In a dict that the user has put together, only an unused optimiser can tell that the weights are untrained.
        is_trained = any([part["state"] for part in given.values() if "param_groups" in part] or [True])
        if is_trained and "_loading" not in vars(self):
            company = {"_n_updates": max(self._n_updates, 1), "_is_pretrained": True} | company
        super().set_parameters(self._present_parameters(dict(given)), exact_match, device)
        for name, value in own.items():
            new = value if company.get(name) is None else company[name]
            if isinstance(value, th.Tensor):
                value.data.copy_(new.detach())
            else:
                # SB3 saves a tuple as a list.
                setattr(self, name, RewardTotals(*new) if name == "_reward_totals" else new)

    def save(self, path: ModelPath, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """As in SB3, but an existing file is replaced only once the new one is whole."""
        self._sb3_ext_format = MODEL_FORMAT
        self._sb3_ext_class = next(cls.__name__ for cls in type(self).__mro__ if cls.__module__.startswith("sb3_ext."))
        super().save(path, exclude, include)

    @classmethod
    def _migrate(cls, path: ModelPath, saved: dict[str, Any]) -> dict[str, Any]:
        version = saved.get("_sb3_ext_format")
        if version is None:
            raise ValueError(f"{path} was not saved by sb3-ext: load it with the class that saved it, not {cls.__name__}.")
        if version > MODEL_FORMAT:
            raise ValueError(f"{path} has model format {version}: upgrade sb3-ext to load it.")
        return totals_of_old_model(saved) if hasattr(cls, "_reward_totals") else {}
