"""Lists the names that a release's manual shows, with their arguments.

At a release, run ``python -m tests.stored.names > tests/stored/names.json``.
"""

import inspect
import json

from sb3_ext.common.arguments import constructor_parameters
from scripts.site_pages import public_names


def arguments_of(thing):
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return {"positional": [], "named": [], "required": []}
    own = list(inspect.signature(thing).parameters.values())
    named = constructor_parameters(thing).values() if inspect.isclass(thing) and "__init__" in vars(thing) else own
    return {
        "positional": [p.name for p in own if p.kind == p.POSITIONAL_OR_KEYWORD],
        "named": [p.name for p in named if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)],
        "required": [p.name for p in named if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)],
    }


if __name__ == "__main__":
    things = {path: thing for names in public_names().values() for path, thing in names.items()}
    rows = [f"{json.dumps(path)}: {json.dumps(arguments_of(thing))}" for path, thing in sorted(things.items())]
    print("{\n" + ",\n".join(rows) + "\n}")
