"""The user's functions and controllers in a saved model: each is there, or using it is an error that names it."""

import base64
import json
import pickle
import re
import sys
import warnings
import zipfile
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from stable_baselines3.common.save_util import open_path

from sb3_ext.common.feedback import pickled
from sb3_ext.common.saved_models import ModelPath, model_file

FUNCTIONS = ("reward_fn", "termination_fn", "constraint_fn", "start_state_fn", "warmup_policy", "backup_policy")
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class Missing:
    """Stands for one that could not be saved or restored."""

    name: str
    cause: str

    def __str__(self) -> str:
        return f"The model's {self.name} is missing: {self.cause}. Give {self.name} again, or None."

    def __call__(self, *arguments: Any) -> NoReturn:
        raise ValueError(str(self))


def find_unsavable(functions: Mapping[str, Any]) -> dict[str, Missing]:
    """Those that cannot be pickled, each with a warning."""
    names = [name for name, function in functions.items() if pickled(function) is None]
    for name in names:
        warnings.warn(f"{name} cannot be pickled, so it is not saved. Give {name} to load.", stacklevel=3)
    return {name: Missing(name, "it could not be pickled") for name in names}


def unpickle(content: bytes, python: str | None) -> Any:
    """A function from a script is saved as bytecode, which could crash any version of Python but the one that saved it."""
    if python != PYTHON and b"CodeType" in content:
        raise ValueError(f"it was saved as the bytecode of Python {python}")
    return pickle.loads(content)


def find_missing(path: ModelPath, given: Container[str]) -> dict[str, Missing]:
    """Those that cannot be restored, and are not ``given`` again."""
    file = open_path(model_file(path), "r", suffix="zip")
    with zipfile.ZipFile(file) as archive:
        data = json.loads(archive.read("data"))
        saved_by = re.search(r"Python: (\d+\.\d+)", archive.read("system_info.txt").decode())
    if file is not path:
        file.close()
    missing = {}
    for name in FUNCTIONS:
        if name not in given and isinstance(data.get(name), dict) and ":serialized:" in data[name]:
            try:
                unpickle(base64.b64decode(data[name][":serialized:"]), saved_by and saved_by[1])
            # Unpickling runs the user's imports, which may raise anything.
            except Exception as error:
                missing[name] = Missing(name, str(error))
    return missing
