"""Turns plain data into bytes and back. Reading them can import nothing and call nothing, whoever wrote them."""

import io
import pickle
from collections import OrderedDict
from typing import Any, NoReturn

import numpy as np
import torch as th


class _Writer(pickle.Pickler):
    def persistent_id(self, value: Any) -> tuple[str, Any] | None:
        if type(value) is OrderedDict:
            return "ordered", dict(value)
        if isinstance(value, th.Tensor):
            return "tensor", value.numpy(force=True)
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            np.save(file := io.BytesIO(), value, allow_pickle=False)
            return "array" if isinstance(value, np.ndarray) else "number", file.getvalue()
        return None

    def reducer_override(self, value: Any) -> NoReturn:
        """It is called for all but the built-in numbers, text and containers."""
        raise TypeError(
            f"Workers exchange only numbers, text, arrays and tensors, and lists, tuples and dicts of them. Got {value!r}."
        )


class _Reader(pickle.Unpickler):
    def persistent_load(self, identifier: Any) -> Any:
        kind, content = identifier
        if kind in ("ordered", "tensor"):
            return OrderedDict(content) if kind == "ordered" else th.from_numpy(content)
        array = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
        return array if kind == "array" else array[()]

    def find_class(self, module: str, name: str) -> NoReturn:
        raise RuntimeError(f"A message from another worker names {module}.{name}, but may hold only plain data.")


def encode(value: Any) -> bytes:
    _Writer(file := io.BytesIO(), protocol=5).dump(value)
    return file.getvalue()


def decode(data: bytes) -> Any:
    """Tensors arrive on the CPU."""
    return _Reader(io.BytesIO(data)).load()


def plain_or_text(value: Any) -> Any:
    """``value`` if it can be encoded, and otherwise its text."""
    try:
        encode(value)
    except TypeError:
        return str(value)
    return value
