"""Copies a user's controller with all its state, also where a function holds that state."""

import copy
import functools
import types
from collections.abc import Iterator
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy

# They are large or cannot be copied, and acting changes nothing in them.
_SHARED = (BaseAlgorithm, BasePolicy, types.ModuleType, type)
_OF_LIBRARIES = ("site-packages", "lib/python")


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _globals(function: types.FunctionType) -> dict[str, Any]:
    """Those that it names, unless it belongs to a library."""
    if any(folder in function.__code__.co_filename for folder in _OF_LIBRARIES):
        return {}
    return {name: function.__globals__[name] for name in _names(function.__code__) if name in function.__globals__}


def _held(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [*cells, _globals(value), value.__defaults__, value.__kwdefaults__, vars(value)]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, dict | list | tuple):
        return list(value.values() if isinstance(value, dict) else value)
    return [] if hasattr(value, "__deepcopy__") else list(getattr(value, "__dict__", {}).values())


def copy_controller(controller: Any, name: str) -> Any:
    """``deepcopy`` leaves a function as it is, and so would share the objects that its closure and its globals hold."""
    memo: dict[int, Any] = {}
    functions, seen, waiting = [], {}, [controller]
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, _SHARED):
            memo[id(value)] = value
            continue
        waiting += _held(value)
        if isinstance(value, types.FunctionType):
            functions.append(value)

    scopes = {id(function.__globals__): dict(function.__globals__) for function in functions}
    cells = {id(cell): types.CellType() for function in functions for cell in function.__closure__ or ()}
    for function in functions:
        closure = tuple(cells[id(cell)] for cell in function.__closure__ or ())
        memo[id(function)] = types.FunctionType(function.__code__, scopes[id(function.__globals__)], closure=closure)
    try:
        for function in functions:
            twin, own = (
                memo[id(function)],
                (function.__defaults__, function.__kwdefaults__, vars(function), _globals(function)),
            )
            twin.__defaults__, twin.__kwdefaults__, twin.__dict__, named = copy.deepcopy(own, memo)
            twin.__globals__.update(named)
            for cell in function.__closure__ or ():
                cells[id(cell)].cell_contents = copy.deepcopy(cell.cell_contents, memo)
        return copy.deepcopy(controller, memo)
    except Exception as error:
        raise ValueError(f"{name} cannot be copied: {error}. Give it a __deepcopy__ that builds another like it.") from error
