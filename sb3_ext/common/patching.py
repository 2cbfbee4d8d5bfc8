"""Stands in, for a while, for attributes of one object."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm


@contextmanager
def shadowed(owner: object, **values: Any) -> Iterator[None]:
    """Give attributes other values for a block, past the checks of an assignment."""
    attributes = vars(owner)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)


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
