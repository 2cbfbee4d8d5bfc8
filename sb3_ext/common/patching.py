"""Lets a callback stand in for methods of the one model that it is given, without showing in what that model saves."""

from collections.abc import Callable
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm


class _Exclusions:
    """The model's ``_excluded_save_params`` while it is patched. Patches may be released in any order."""

    def __init__(self, original: Callable[[], list[str]]) -> None:
        self.original, self.names = original, ["_excluded_save_params"]

    def __call__(self) -> list[str]:
        return [*self.original(), *self.names]


class Patch:
    """Until ``release``, the model calls these functions in place of its methods of the same names."""

    def __init__(self, model: BaseAlgorithm, **methods: Callable[..., Any]) -> None:
        self._attributes = attributes = vars(model)
        self._own = {name: attributes.get(name) for name in methods}
        if not isinstance(attributes.get("_excluded_save_params"), _Exclusions):
            attributes["_excluded_save_params"] = _Exclusions(model._excluded_save_params)
        self._exclusions: _Exclusions = attributes["_excluded_save_params"]
        self._exclusions.names += methods
        attributes.update(methods)

    def release(self) -> None:
        while self._own:
            name, own = self._own.popitem()
            self._exclusions.names.remove(name)
            self._attributes.pop(name, None)
            if own is not None:
                self._attributes[name] = own
            if len(self._exclusions.names) == 1:
                del self._attributes["_excluded_save_params"]
