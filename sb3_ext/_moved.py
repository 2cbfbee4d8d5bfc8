"""Lets pickle find the classes that saved files name by the module that they were in then."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# All are under ``sb3_ext``.
MOVED = {
    "common.episode_returns": "onpolicy.episode_returns",
    "hmbsac.real_trials": "hmbsac.migrate",
    "hmbsac.shield": "plants.shield",
    "robotics.statistics": "common.normalization",
}


class MovedModules:
    """An import finder and loader for the old paths. SB3 unpickles by itself, so there is no other place to map them."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        return ModuleSpec(name, self) if package == "sb3_ext" and old in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's plain module will do."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"sb3_ext.{MOVED[module.__name__.removeprefix('sb3_ext.')]}")


sys.meta_path.append(MovedModules())
