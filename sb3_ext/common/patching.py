"""Stands in, for a while, for attributes of one object."""

import inspect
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


def is_patch(owner: object, name: str) -> bool:
    """Whether an attribute of this name hides a method."""
    return inspect.isfunction(getattr(type(owner), name, None))


class Patch:
    """Until ``release``, the model calls these functions in place of its methods, and they are not saved with it."""

    def __init__(self, model: BaseAlgorithm, **methods: Callable[..., Any]) -> None:
        self._model, self._own = model, {name: vars(model).get(name) for name in methods}
        vars(model).update(methods, _excluded_save_params=self._excluded)

    def _excluded(self) -> list[str]:
        model = self._model
        return [*type(model)._excluded_save_params(model), *(name for name in vars(model) if is_patch(model, name))]

    def release(self) -> None:
        attributes = vars(self._model)
        while self._own:
            name, own = self._own.popitem()
            attributes.pop(name, None)
            if own is not None:
                attributes[name] = own
        if sum(is_patch(self._model, name) for name in attributes) == 1:
            attributes.pop("_excluded_save_params", None)
