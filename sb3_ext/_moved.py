"""Keeps released module paths importable, for users' programs and for the class names inside their saved files."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# The old module, and those that now hold its names. All are under ``sb3_ext``.
MOVED = {
    **{
        f"hmbsac.{name}": [f"offpolicy.{name}"]
        for name in ("adam", "blas", "compiler", "networks", "observations", "scaler", "transitions", "update")
    },
    **{
        f"hmbsac.{name}": [f"hmbsac.model.{name}"]
        for name in ("dynamics", "ensemble", "gp", "termination_model", "world_model")
    },
    "hmbsac.losses": ["offpolicy.losses", "hmbsac.model.losses"],
    **{
        f"common.{name}": [f"onpolicy.{name}"] for name in ("episode_returns", "recurrence", "stateful_policy", "stateful_ppo")
    },
    "common.on_policy": ["onpolicy.base"],
    "common.q_learning": ["offpolicy.q_learning"],
    "common.views": ["viewing"],
    "robotics.statistics": ["common.normalization"],
}


class MovedModules:
    """An import finder and loader for the old paths."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        return ModuleSpec(name, self) if package == "sb3_ext" and old in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's plain module will do."""

    def exec_module(self, module: ModuleType) -> None:
        homes = [importlib.import_module(f"sb3_ext.{new}") for new in MOVED[module.__name__.removeprefix("sb3_ext.")]]
        if len(homes) == 1:
            # The module itself, so that setting one of its constants still has an effect.
            sys.modules[module.__name__] = homes[0]
        for home in homes:
            vars(module).update({name: value for name, value in vars(home).items() if not name.startswith("__")})


sys.meta_path.append(MovedModules())
