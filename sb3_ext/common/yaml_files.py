"""Reads YAML as people type it."""

import math
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import yaml

MAX_BYTES, MAX_VALUES = 1_000_000, 1_000_000


class _Loader(yaml.SafeLoader):
    """Reads ``1e-3`` as a number, as YAML 1.2 does, and takes tabs wherever that does: anywhere but in the indentation."""

    def scan_to_next_token(self) -> None:
        super().scan_to_next_token()
        while self.peek() == "\t":
            width = next(index for index in count() if self.peek(index) not in " \t")
            if self.allow_simple_key and not self.flow_level and self.peek(width) not in "#\r\n\0":
                raise yaml.MarkedYAMLError(problem="indent with spaces, not tabs", problem_mark=self.get_mark())
            self.forward(width)
            super().scan_to_next_token()


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [part for pair in node.value for part in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _measure(node: yaml.Node, sizes: dict[yaml.Node, float]) -> float:
    """The values below a node once its aliases are written out. ``sizes`` gains each node that it leads to."""
    if node not in sizes:
        # An alias inside its own anchor never ends.
        sizes[node] = math.inf
        sizes[node] = 1 + sum(_measure(child, sizes) for child in _children(node))
        if sizes[node] > MAX_VALUES:
            raise yaml.MarkedYAMLError(
                problem=f"its aliases expand to over {MAX_VALUES:,} values", problem_mark=node.start_mark
            )
    return sizes[node]


def _refuse_repeats(keys: Iterable[yaml.Node]) -> None:
    seen = set()
    for key in keys:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)


def _check(root: yaml.MappingNode, used: Collection[str] | None, names_under: str | None) -> None:
    _measure(root, {})
    entries = [(key, value) for key, value in root.value if used is None or key.value in used]
    _refuse_repeats(key for key, _ in entries)
    reached: dict[yaml.Node, float] = {}
    for key, value in entries:
        _measure(value, reached)
        if key.value == names_under and isinstance(value, yaml.MappingNode):
            for name, _ in value.value:
                name.tag = name.tag if name.value == "<<" else "tag:yaml.org,2002:str"
    for node in reached:
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats(key for key, _ in node.value)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


def read_mapping(path: str | Path, used: Collection[str] | None = None, names_under: str | None = None) -> dict[Any, Any]:
    """The mapping in a YAML file. PyYAML works out the encoding from the bytes: UTF-8, or UTF-16 with a mark.

    :param used: The entries in which a key given twice is an error. By default, all.
    :param names_under: An entry whose own keys are names, so that ``on`` and ``1.10`` stay as they were typed.
    """
    if os.path.getsize(path) > MAX_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes for a YAML file.")
    with open(path, "rb") as file:
        try:
            loader = _Loader(file)
            if isinstance(root := loader.get_single_node(), yaml.MappingNode):
                _check(root, used, names_under)
            content = root and (loader.construct_document(root) if isinstance(root, yaml.MappingNode) else root.value)
        except RecursionError:
            raise ValueError(f"{path} is nested too deeply.") from None
        except yaml.reader.ReaderError as error:
            raise ValueError(f"{path} is not UTF-8 text at byte {error.position}: save it as UTF-8.") from None
        except yaml.YAMLError as error:
            raise ValueError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold 'name: value' entries, but {'is empty' if content is None else 'holds none'}.")
    return content


def number(value: Any, name: str, kind: str = "a number") -> float:
    """``value`` as a number, in quotes or not."""
    if not isinstance(value, bool):
        with suppress(TypeError, ValueError):
            return float(value)
    raise ValueError(f"{name} must be {kind}, got {value!r}")


def whole_number(value: Any, name: str) -> int:
    """``value`` as an integer, where it is one however it was written."""
    result = number(value, name, "a whole number")
    if not result.is_integer():
        raise ValueError(f"{name} must be a whole number, got {value!r}")
    return int(result)
