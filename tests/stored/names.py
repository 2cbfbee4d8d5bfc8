"""Lists a release's public names and their arguments: ``python tests/stored/names.py > names.json``, with it on the path."""

import importlib
import inspect
import json
import pkgutil

import sb3_ext
from sb3_ext.common.arguments import constructor_parameters


def arguments_of(thing):
    own = list(inspect.signature(thing).parameters.values())
    named = constructor_parameters(thing).values() if inspect.isclass(thing) and "__init__" in vars(thing) else own
    return {
        "positional": [p.name for p in own if p.kind == p.POSITIONAL_OR_KEYWORD],
        "named": [p.name for p in named if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)],
        "required": [p.name for p in named if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)],
    }


def public_names():
    for info in pkgutil.walk_packages(sb3_ext.__path__, "sb3_ext."):
        if "._" in info.name:
            continue
        for name, thing in vars(importlib.import_module(info.name)).items():
            is_own = getattr(thing, "__module__", None) == info.name and (inspect.isclass(thing) or inspect.isfunction(thing))
            if is_own and not name.startswith("_"):
                is_error = inspect.isclass(thing) and issubclass(thing, Exception)
                yield f"{info.name}:{name}", None if is_error else arguments_of(thing)


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(path)}: {json.dumps(arguments)}" for path, arguments in public_names()) + "\n}")
