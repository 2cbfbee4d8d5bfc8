"""Reads YAML as people type it."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml


class _Loader(yaml.SafeLoader):
    """Reads ``1e-3`` as a number, as YAML 1.2 does, and refuses a key given twice."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return node


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


def read_mapping(path: str | Path) -> dict[Any, Any]:
    """The mapping in a YAML file. PyYAML works out the encoding from the bytes: UTF-8, or UTF-16 with a mark."""
    with open(path, "rb") as file:
        try:
            content = yaml.load(file, _Loader)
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
