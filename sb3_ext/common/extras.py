"""Optional dependencies."""

import importlib
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    """Import a module, or say which extra of this package installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f'This needs {module}: pip install "sb3-ext[{extra}]"') from error
