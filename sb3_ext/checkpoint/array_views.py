"""Attributes that are views of another array, such as MuJoCo's ``data.qpos``. A copy in their place would never move again."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ArrayView:
    """Where a view lies within the array that ``path`` leads to from the layer, and what it held."""

    path: tuple[str, ...]
    offset: int
    strides: tuple[int, ...]
    values: np.ndarray


def is_mujoco_object(value: Any) -> bool:
    return type(value).__module__.startswith("mujoco.")


def _sources(layer: Any) -> dict[tuple[str, ...], np.ndarray]:
    """The arrays that a layer may hold views of: its own, those of the task beneath it, and MuJoCo's."""
    found: dict[tuple[str, ...], np.ndarray] = {}
    for prefix, owner in (((), layer), (("unwrapped",), layer.unwrapped)):
        for name, value in vars(owner).items():
            if isinstance(value, np.ndarray) and value.flags.owndata:
                found[(*prefix, name)] = value
            elif type(value).__name__ in ("MjData", "MjModel"):
                # The arrays of the constraints move and change their size from step to step.
                fields = (field for field in dir(value) if not field.startswith(("_", "efc_")))
                found |= {(*prefix, name, field): getattr(value, field) for field in fields}
    return {path: array for path, array in found.items() if isinstance(array, np.ndarray) and array.flags.c_contiguous}


def _replace(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: _replace(item, kind, function) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_replace(item, kind, function) for item in value)
    return function(value) if isinstance(value, kind) else value


def mark_views(layer: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """``attributes``, with an ``ArrayView`` in place of each view."""
    sources = functools.cache(lambda: _sources(layer))

    def mark(array: np.ndarray) -> Any:
        if not array.flags.owndata and array.dtype != object:
            for path, source in sources().items():
                if np.may_share_memory(array, source):
                    return ArrayView(path, array.ctypes.data - source.ctypes.data, array.strides, array.copy())
        return array

    return _replace(attributes, np.ndarray, mark)


def set_attributes(layer: Any, attributes: dict[str, Any]) -> None:
    """Give the layer attributes from ``mark_views``. The layers beneath it must have theirs already."""

    def rebuild(view: ArrayView) -> np.ndarray:
        source = functools.reduce(getattr, view.path, layer)
        array: np.ndarray = np.ndarray(view.values.shape, view.values.dtype, source, view.offset, view.strides)
        if array.flags.writeable:
            array[...] = view.values
        return array

    # The first pass puts in place the arrays that the views belong to.
    vars(layer).update(attributes)
    vars(layer).update(_replace(attributes, ArrayView, rebuild))
