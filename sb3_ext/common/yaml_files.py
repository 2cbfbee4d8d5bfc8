"""Reads YAML as people type it."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode, YAMLError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.resolver import VersionedResolver

MAX_BYTES, MAX_VALUES = 1_000_000, 1_000_000
# The parser takes no tab for a space. Those in quotes are text, and those in the indentation are an error.
_TABS = re.compile(r"""('[^'\n]*'|"[^"\n]*"|^ *\t[ \t]*(?=[^\s#]))|\t""", re.MULTILINE)


class _Resolver(VersionedResolver):
    """YAML 1.2, but yes, no, on and off are true and false, as the Zoo reads them. The text "no" would count as true."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return super().resolve(kind, "true" if str(value).lower() in ("yes", "no", "on", "off") else value, implicit)


def _mappings(root: Node) -> set[MappingNode]:
    """Those that ``root`` holds, or leads to by an alias."""
    nodes = [root]
    for node in nodes:
        if not isinstance(node, ScalarNode):
            nodes += node.value if isinstance(node, SequenceNode) else (value for _, value in node.value)
        if len(nodes) > MAX_VALUES:
            raise YAMLError(f"its aliases expand to over {MAX_VALUES:,} values")
    return {node for node in nodes if isinstance(node, MappingNode)}


def _check_keys(mapping: MappingNode) -> None:
    """The library overlooks a repeated key beside a ``<<``, and refuses a second ``<<``, which the Zoo takes."""
    pairs: dict[str, tuple[Node, Node]] = {}
    for key, value in mapping.value:
        if not isinstance(key, ScalarNode):
            raise MarkedYAMLError(problem="a key must be a name", problem_mark=key.start_mark)
        if key.value in pairs:
            if key.value != "<<":
                raise MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            value = MappingNode(mapping.tag, [(key, SequenceNode("tag:yaml.org,2002:seq", [value, pairs["<<"][1]]))])
        pairs[key.value] = key, value
    mapping.value = list(pairs.values())


def _construct(yaml: YAML, root: MappingNode, used: Collection[str] | None, names_under: str | None) -> dict[Any, Any]:
    unused = {str(key.value) for key, _ in root.value if used is not None and key.value not in (*used, "<<")}
    root.value = [(key, value) for key, value in root.value if str(key.value) not in unused]
    for mapping in _mappings(root):
        _check_keys(mapping)
    for key, value in root.value:
        if key.value == names_under and isinstance(value, MappingNode):
            for name, _ in value.value:
                name.tag = name.tag if name.value == "<<" else "tag:yaml.org,2002:str"
    return dict.fromkeys(unused) | yaml.constructor.construct_document(root)


def read_mapping(path: str | Path, used: Collection[str] | None = None, names_under: str | None = None) -> dict[Any, Any]:
    """The mapping in a YAML file, which is in UTF-8 or UTF-16.

    :param used: The entries to read. The others are None, whatever is wrong with them. By default, all.
    :param names_under: An entry whose own keys are names, so that ``on`` and ``1.10`` stay as they were typed.
    """
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes for a YAML file.")
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver = _Resolver
    try:
        root = yaml.compose(_TABS.sub(lambda match: match[1] or " ", data.decode(json.detect_encoding(data))))
        if isinstance(root, MappingNode):
            return _construct(yaml, root, used, names_under)
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply.") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text at byte {error.start}: save it as UTF-8.") from None
    except (YAMLError, ValueError) as error:
        advice = "indent with spaces, not tabs: " * ("character '\\t'" in str(error))
        raise ValueError(f"{path} is not valid YAML: {advice}{error}") from None
    raise ValueError(f"{path} must hold 'name: value' entries, but {'is empty' if root is None else 'holds none'}.")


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
