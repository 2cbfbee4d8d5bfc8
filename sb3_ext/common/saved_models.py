"""Reads a saved model's attributes without building it."""

import io
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.save_util import json_to_data, open_path

ModelPath = str | Path | io.BufferedIOBase


def model_file(path: ModelPath) -> ModelPath:
    """The file that ``save(path)`` wrote. SB3 would stop at a folder of that name."""
    is_hidden = isinstance(path, str | Path) and Path(path).is_dir() and Path(f"{Path(path)}.zip").is_file()
    return f"{Path(path)}.zip" if is_hidden else path  # type: ignore[arg-type]


def _read_data(path: ModelPath) -> str:
    file = open_path(model_file(path), "r", suffix="zip")
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.read("data").decode()
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"{path} is not a saved model, or is damaged: {error}") from error
    finally:
        if file is not path:
            file.close()


def read_saved_attributes(path: ModelPath, custom_objects: dict[str, Any] | None = None) -> dict[str, Any]:
    """The attributes in a saved model.

    :param path: The model's file.
    :param custom_objects: Stand-ins for attributes that cannot be unpickled.
    """
    return json_to_data(_read_data(path), custom_objects)


def saved_class(path: ModelPath) -> str | None:
    """The name of the class of ours that saved it, or None for any other."""
    return json.loads(_read_data(path)).get("_sb3_ext_class")


def pickled_names(path: ModelPath) -> set[str]:
    """Those of the attributes that JSON could not hold."""
    return {
        name for name, value in json.loads(_read_data(path)).items() if isinstance(value, dict) and ":serialized:" in value
    }


def same_setting(first: Any, second: Any) -> bool:
    """Equality up to what saving does: tuples and arrays come back as lists.

    :param first: One value.
    :param second: The other.
    """
    first, second = (value.tolist() if isinstance(value, np.ndarray) else value for value in (first, second))
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(same_setting, first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same_setting(value, second[key]) for key, value in first.items())
    return bool(first == second)
