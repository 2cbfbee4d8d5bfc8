"""Checking and resolving the arguments that users give to an algorithm."""

import difflib
import functools
import inspect
import numbers
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any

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


def constructor_parameters(cls: type) -> dict[str, inspect.Parameter]:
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


def refuse_unknown(names: Iterable[str], known: Iterable[str], owner: str) -> None:
    """Raise for the first of ``names`` that is not ``known``, suggesting the nearest one."""
    known = sorted(known)
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(str(name), known, n=1)
            advice = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {', '.join(known)}."
            raise ValueError(f"{owner} has no {name!r}. {advice}")


def require_integers(owner: object, minimum: int, *names: str) -> None:
    """Raise unless each named attribute of ``owner`` is an integer of at least ``minimum``."""
    for name in names:
        value = getattr(owner, name)
        if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < minimum:
            raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")


def require_between(name: str, value: Any, low: float, high: float) -> None:
    """Raise unless ``value`` is a number in [low, high]."""
    if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
        raise ValueError(f"{name} must be a number in [{low}, {high}], got {value!r}")


def require_booleans(owner: object, *names: str) -> None:
    """Raise unless each named attribute of ``owner`` is True or False. The text "false" would count as true."""
    for name in names:
        if getattr(owner, name) not in (True, False):
            raise ValueError(f"{name} must be True or False, got {getattr(owner, name)!r}")
