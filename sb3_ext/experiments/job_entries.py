"""What a job takes from its hyperparameter file, so that a sweep can tell when that has changed."""

import functools
import hashlib
import importlib.util
import json
from pathlib import Path
from typing import Any

from sb3_ext._registry import ALGORITHMS, HYPERPARAMS_FOLDER
from sb3_ext.common.yaml_files import read_mapping
from sb3_ext.experiments.sweep_file import Job


def _source_of(module: str) -> Path:
    spec = importlib.util.find_spec(module)
    return Path(spec.origin if spec and spec.origin else module)


def file_behind(job: Job, sweep_folder: Path) -> Path:
    """It is found without importing the Zoo, which takes seconds."""
    given = job.settings.get("conf_file")
    if given is None:
        stock = _source_of("rl_zoo3").parent / "hyperparams" / f"{job.algo}.yml"
        return ALGORITHMS[job.algo].hyperparams if job.algo in ALGORITHMS else stock
    if given.startswith("shipped:"):
        return HYPERPARAMS_FOLDER / "recipes" / f"{given.removeprefix('shipped:')}.yml"
    return sweep_folder / given if given.lower().endswith((".yml", ".yaml", ".py")) else _source_of(given)


@functools.lru_cache(64)
def _entries(path: Path, digest: str, env_id: str) -> dict[str, Any]:
    names = [env_id] if env_id in read_mapping(path, used=()) else ["default", "atari"]
    return {name: entry for name, entry in read_mapping(path, used=names).items() if isinstance(entry, dict)}


def entries_behind(job: Job, sweep_folder: Path) -> Any:
    """The entries that the job may read, without what the sweep overrides; or a digest of a Python file.

    It is None for a file that cannot be read. The run itself then says why.
    """
    try:
        path = file_behind(job, sweep_folder)
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        if path.suffix == ".py":
            return digest
        entries = _entries(path, digest, job.env)
    except (OSError, ValueError, ImportError):
        return None
    overridden = job.settings.get("hyperparams", {}).keys() | (job.settings.keys() & {"n_timesteps", "env_kwargs"})
    used = {name: {key: entry[key] for key in entry if key not in overridden} for name, entry in entries.items()}
    return json.loads(json.dumps(used, default=str))
