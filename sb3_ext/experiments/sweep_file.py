"""Turns a sweep file into its jobs."""

import itertools
import json
import math
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sb3_ext.common.arguments import refuse_unknown
from sb3_ext.common.yaml_files import read_mapping, whole_number

JOB_FORMAT = 2
JOB_NAME = "job.json"
MAX_JOBS = 10_000
# In place of the version or the commit that made a run.
UNKNOWN = "unknown"

_COUNTS = ("n_timesteps", "eval_freq", "eval_episodes", "n_eval_envs", "save_freq", "n_workers")
_MAPPINGS = ("hyperparams", "env_kwargs")
_SETTINGS = (*_COUNTS, *_MAPPINGS, "conf_file", "device", "gym_packages")
_AXES = ("algos", "envs", "seeds")
_SAFE_NAME = re.compile(r"\w[\w.=+-]*")


@dataclass(frozen=True)
class Job:
    """One Zoo run of a sweep. ``settings`` are the Zoo's flags, by their names in Python."""

    algo: str
    env: str
    variant: str
    seed: int
    settings: dict[str, Any]

    @property
    def name(self) -> str:
        """Also the job's folder, below the sweep's."""
        return f"{self.env.replace('/', '-')}/{self.algo}{'-' * bool(self.variant)}{self.variant}/seed_{self.seed}"

    def description(self) -> dict[str, Any]:
        """The content of ``job.json``: what decides the result, and so not how often it is saved or where it runs."""
        settings = {name: value for name, value in self.settings.items() if name not in ("save_freq", "device")}
        return json.loads(json.dumps({"format": JOB_FORMAT} | asdict(self) | {"settings": settings}))

    def flags(self, sweep_folder: Path) -> list[str]:
        """The arguments of ``sb3-ext train``. A relative ``conf_file`` is taken from ``sweep_folder``."""
        flags = ["--algo", self.algo, "--env", self.env, "--seed", str(self.seed)]
        for name, value in self.settings.items():
            if name in _MAPPINGS:
                # The Zoo evaluates each value as Python, so text goes in quoted and stays text.
                words = [f"{key}:{_literal(item)}" for key, item in value.items()]
            elif name == "conf_file" and value.lower().endswith((".yml", ".yaml", ".py")):
                words = [str(sweep_folder / value)]
            else:
                words = [str(item) for item in _as_list(value)]
            flags += [f"--{name.replace('_', '-')}", *words] if words else []
        return flags


def read_jobs(path: Path) -> list[Job]:
    """Every variant × environment × algorithm × seed, with each seed of them all before the next seed."""
    content = read_mapping(path, names_under="variants")
    try:
        refuse_unknown(content, (*_AXES, *_SETTINGS, "variants"), "A sweep")
        variants = _mapping(content.pop("variants", None), "variants") or {"": {}}
        jobs: list[Job] = []
        for name, variant in variants.items():
            jobs += _variant_jobs(str(name), content, _mapping(variant, f"variant {name}"), MAX_JOBS - len(jobs))
        if len({job.name.lower() for job in jobs}) < len(jobs):
            raise ValueError("an algorithm, environment, seed or variant is listed twice")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return sorted(jobs, key=lambda job: job.seed)


def _variant_jobs(name: str, shared: dict[str, Any], own: dict[str, Any], room: int) -> list[Job]:
    refuse_unknown(own, (*_AXES, *_SETTINGS), f"Variant {name!r}")
    settings = {key: value for key, value in (shared | own).items() if value is not None}
    for key in settings.keys() & _MAPPINGS:
        settings[key] = _mapping(shared.get(key), key) | _mapping(own.get(key), key)
        _literal(settings[key])
    for key in settings.keys() & _COUNTS:
        settings[key] = whole_number(settings[key], key)
    if not isinstance(settings.get("conf_file", ""), str):
        raise ValueError(f"conf_file must be a path, got {settings['conf_file']!r}")
    algos, envs, seeds = axes = [_as_list(settings.pop(axis, [])) for axis in _AXES]
    for axis, values in zip(_AXES, axes, strict=True):
        if not values:
            raise ValueError(f"{axis} is missing or empty")
    if math.prod(map(len, axes)) > room:
        raise ValueError(f"a sweep holds at most {MAX_JOBS} runs")
    seeds = [whole_number(seed, "each seed") for seed in seeds]
    if min(seeds) < 0:
        raise ValueError(f"seeds must not be negative, got {min(seeds)}")
    for word in (*algos, *(str(env).replace("/", "-") for env in envs), *([name] if name else [])):
        if not isinstance(word, str) or not _SAFE_NAME.fullmatch(word):
            raise ValueError(f"{word!r} names a folder, so it may hold only letters, digits and _.=+- (write lists as [a, b])")
    return [Job(algo, str(env), name, seed, settings) for env, algo, seed in itertools.product(envs, algos, seeds)]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _mapping(value: Any, name: str) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise ValueError(f"{name} must hold 'name: value' entries, got {value!r}")
    return value or {}


def _literal(value: Any) -> str:
    """Python source for a YAML value."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if not isinstance(value, str | int | float | None):
        raise ValueError(f"{value} is read as a {type(value).__name__}: put it in quotes")
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)
