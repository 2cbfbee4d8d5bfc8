"""Checking and resolving the arguments that users give to an algorithm."""

import difflib
import functools
import inspect
import math
import numbers
import operator
import pkgutil
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

# A callable, its dotted path, or {dotted path: keyword arguments}, as the Zoo writes wrappers and callbacks.
FunctionLike = Callable[..., Any] | str | Mapping[str, Mapping[str, Any]]


def resolve_function(value: FunctionLike, name: str) -> Callable[..., Any]:
    """The callable that the argument ``name`` stands for."""
    if isinstance(value, Mapping) and len(value) == 1:
        [(path, keywords)] = value.items()
        return functools.partial(resolve_function(path, name), **keywords)
    try:
        function = pkgutil.resolve_name(value) if isinstance(value, str) else value
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"{name}={value!r} cannot be imported: {error}") from error
    if not callable(function):
        raise ValueError(f"{name} must be a function, its dotted path or {{path: keyword arguments}}, got {value!r}")
    return function


@functools.cache
def constructor_parameters(cls: type) -> Mapping[str, inspect.Parameter]:
    """The named arguments of a class, following ``**kwargs`` up to its bases."""
    parameters: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__:
        if "__init__" not in vars(base):
            continue
        own = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
        parameters = {p.name: p for p in own if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)} | parameters
        if all(p.kind != p.VAR_KEYWORD for p in own):
            break
    return parameters


def arguments_for(base: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a constructor's ``locals()`` that the constructor of its base takes too."""
    return {name: values[name] for name in constructor_parameters(base) if name in values}


def plain_numbers(value: Any) -> Any:
    """``value`` with Python's numbers in place of NumPy's, which PyTorch would save in an optimiser and refuse to load."""
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        return value.item()
    if type(value) not in (dict, list, tuple):
        return value
    items = list(value.values() if isinstance(value, dict) else value)
    plain = [plain_numbers(item) for item in items]
    if all(map(operator.is_, items, plain)):
        return value
    return dict(zip(value, plain, strict=True)) if isinstance(value, dict) else type(value)(plain)


def refuse_unknown(names: Iterable[str], known: Iterable[str], owner: str) -> None:
    """Raise for the first of ``names`` that is not ``known``, suggesting the nearest one."""
    known = sorted(known)
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(str(name), known, n=1, cutoff=0.7)
            advice = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {', '.join(known)}."
            raise ValueError(f"{owner} has no {name!r}. {advice}")


def steps_per_env(given: Any, env: object, total: int, least: int = 1) -> Any:
    """The steps of each environment in a rollout. Unless they are given, all together take about ``total``."""
    return max(total // getattr(env, "num_envs", 1), least) if given is None else given


def require_count(name: str, value: Any, minimum: int = 1) -> None:
    """Raise unless ``value`` is an integer of at least ``minimum``."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")


def require_integers(owner: object, minimum: int, *names: str) -> None:
    """The same for each named attribute of ``owner``."""
    for name in names:
        require_count(name, getattr(owner, name), minimum)


def require_between(name: str, value: Any, low: float, high: float) -> None:
    """Raise unless ``value`` is a number in [low, high]."""
    if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
        raise ValueError(f"{name} must be a number in [{low}, {high}], got {value!r}")


def require_numbers(owner: object, low: float, high: float, *names: str, unless: tuple[str | None, ...] = ()) -> None:
    """The same for each named attribute of ``owner``, unless it is one of these, such as None or "auto"."""
    for name in names:
        if not (isinstance(value := getattr(owner, name), str | None) and value in unless):
            require_between(name + "".join(f", unless it is {word!r}," for word in unless), value, low, high)


def require_booleans(owner: object, *names: str) -> None:
    """Raise unless each named attribute of ``owner`` is True or False. The text "false" would count as true."""
    for name in names:
        if getattr(owner, name) not in (True, False):
            raise ValueError(f"{name} must be True or False, got {getattr(owner, name)!r}")


def initial_ent_coef(ent_coef: str | float) -> float:
    """The first value of a number, "auto" or "auto_NUMBER". It is stored as a logarithm, so 0 becomes the least float.

    :param ent_coef: The setting, as SAC takes it.
    """
    try:
        value = 1.0 if ent_coef == "auto" else float(str(ent_coef).removeprefix("auto_"))
    except ValueError:
        raise ValueError(f'ent_coef must be a number, "auto" or "auto_0.1", got {ent_coef!r}') from None
    require_between("ent_coef", value, sys.float_info.min if str(ent_coef).startswith("auto") else 0, math.inf)
    return max(value, sys.float_info.min)
