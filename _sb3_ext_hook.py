"""Registers sb3-ext with the RL Zoo as soon as the Zoo is imported.

``sb3_ext_hook.pth`` imports this at every interpreter start, so it imports nothing that is not loaded already.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class _RegisteringLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        try:
            from sb3_ext.zoo import register

            register()
        except Exception as error:
            import warnings

            warnings.warn(f"sb3-ext could not register with the RL Zoo, which goes on without it: {error!r}", stacklevel=2)


class _ZooFinder:
    """Stays in place after a match, because finding the Zoo does not mean that it will be imported."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "rl_zoo3" or os.environ.get("SB3_EXT_NO_AUTOREGISTER", "0") not in ("", "0"):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None and spec.loader is not None:
                spec.loader = _RegisteringLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


sys.meta_path.insert(0, _ZooFinder())
