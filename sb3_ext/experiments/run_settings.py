"""What tells Zoo runs apart, read from their files as text: nothing in them is built or unpickled."""

import json
from pathlib import Path
from typing import Any

import yaml

Settings = dict[str, str]

MAX_LABEL = 40


def _text(value: Any) -> str:
    if not isinstance(value, str):
        return json.dumps(value, sort_keys=True).replace('"', "")
    try:
        return f"{float(value):.12g}"
    except ValueError:
        return value


def _read(path: Path) -> dict[str, Any]:
    """The Zoo writes an ``OrderedDict``, which reads as a list that holds the list of its pairs."""
    try:
        content = yaml.load(path.read_bytes(), yaml.BaseLoader) if path.is_file() else {}
        return content if isinstance(content, dict) else dict(content[0])
    except (yaml.YAMLError, TypeError, ValueError, IndexError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def read_settings(run_folder: Path, summary: dict[str, Any]) -> Settings:
    """The hyperparameters, the environments' arguments, the length, the workers, and whether it was a warm start."""
    folder = next((path.parent for path in run_folder.glob("*/args.yml")), run_folder)
    flags, settings = _read(folder / "args.yml"), _read(folder / "config.yml")
    for name in ("env_kwargs", "eval_env_kwargs"):
        given = flags.get(name) if isinstance(flags.get(name), dict) else settings.get(name)
        settings.pop(name, None)
        settings |= {f"{name}.{key}": value for key, value in given.items()} if isinstance(given, dict) else {}
    asked = flags["n_timesteps"] if float(flags.get("n_timesteps", -1)) > 0 else settings.get("n_timesteps")
    settings["n_timesteps"] = str(summary.get("total_timesteps") or asked or summary.get("num_timesteps"))
    if flags.get("trained_agent"):
        settings["warm_start"] = "yes"
    if "n_workers" in flags:
        settings["n_workers"] = flags["n_workers"]
    texts = {name: _text(value) for name, value in settings.items()}
    if texts.get("normalize") == "false":
        # A warm start writes this down, where its first run left it unsaid.
        del texts["normalize"]
    return texts


def distinctions(runs: list[Settings]) -> list[str]:
    """For each run, the settings in which they are not all alike. A long value is shortened, and numbered."""
    names = sorted({name for settings in runs for name in settings})
    labels: list[list[str]] = [[] for _ in runs]
    for name in names:
        values = [settings.get(name) for settings in runs]
        known = list(dict.fromkeys(values))
        for label, value in zip(labels, values, strict=True):
            if len(known) > 1 and value is not None:
                shown = value if len(value) <= MAX_LABEL else f"{value[:MAX_LABEL]}… ({known.index(value) + 1})"
                label.append(f"{name}={shown}")
    return [" ".join(label) for label in labels]
