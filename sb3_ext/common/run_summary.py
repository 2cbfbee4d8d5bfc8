"""``summary.json``: the mark of a finished Zoo run, and what a report needs to know of it without unpickling."""

import json
from pathlib import Path
from typing import Any

from sb3_ext.common.files import atomic_write

SUMMARY_FORMAT = 1
SUMMARY_NAME = "summary.json"


def write_summary(run_folder: Path, **fields: Any) -> None:
    with atomic_write(run_folder / SUMMARY_NAME) as file:
        file.write(json.dumps({"format": SUMMARY_FORMAT} | fields, indent=1, default=lambda number: number.item()).encode())


def read_summary(run_folder: Path) -> dict[str, Any] | None:
    """None while the run is unfinished."""
    path = run_folder / SUMMARY_NAME
    if not path.is_file():
        return None
    try:
        summary = json.loads(path.read_bytes())
        is_newer = summary["format"] > SUMMARY_FORMAT
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error}). Delete it, and sb3-ext resume writes it anew.") from error
    if is_newer:
        raise ValueError(f"{path} has format {summary['format']}: upgrade sb3-ext to read it.")
    return summary
