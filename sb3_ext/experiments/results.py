"""Per-seed results: gathered from Zoo run folders, and stored as a small JSON file."""

import json
import os
import warnings
import zipfile
from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from sb3_ext.common.files import atomic_write
from sb3_ext.common.run_summary import SUMMARY_NAME, read_summary
from sb3_ext.experiments.run_settings import Settings, distinctions, read_settings
from sb3_ext.experiments.sweep_file import JOB_NAME, UNKNOWN

RESULTS_FORMAT = 2


@dataclass(frozen=True)
class Result:
    """One run: each evaluation's mean return, length and success. ``seed`` and ``seconds`` are unknown for a plain Zoo run."""

    env: str
    algo: str
    variant: str
    seed: int | None
    seconds: float | None
    timesteps: list[int]
    returns: list[float]
    lengths: list[float] | None = None
    successes: list[float] | None = None
    # The code that made it, which only a sweep records. Format 1 did not.
    version: str = field(default=UNKNOWN, compare=False)
    commit: str = field(default=UNKNOWN, compare=False)
    # Whether the last evaluation is known to be that of the final model. It is not stored.
    is_to_end: bool = field(default=False, compare=False)

    @property
    def label(self) -> str:
        return f"{self.algo} {self.variant}".strip()

    def curve(self, metric: str) -> list[float]:
        """The evaluations' "return", "length" or "success"."""
        curve = {"return": self.returns, "length": self.lengths, "success": self.successes}[metric]
        if curve is None:
            raise ValueError(f"The {metric} of episodes was not stored for {self.label} on {self.env}.")
        return curve


def read_results(path: Path, *more: Path) -> list[Result]:
    """From results files, or from every finished run below folders.

    A run counts once, however many of them lead to it. Runs that differ in more than their seed get different labels.
    """
    alike: dict[tuple[str, str], list[tuple[Result, Settings]]] = defaultdict(list)
    folders: set[Path] = set()
    for source in (path, *more):
        runs = _read_folder(source, folders) if source.is_dir() else _with_lengths(_read_file(source))
        earlier = {key: [result for result, _ in found] for key, found in alike.items()}
        for result, settings in runs:
            if result not in earlier.get((result.env, result.label), ()):
                alike[result.env, result.label].append((result, settings))
    labelled = [
        replace(result, variant=f"{result.variant} {label}".strip())
        for found in alike.values()
        for (result, _), label in zip(found, distinctions([settings for _, settings in found]), strict=True)
    ]
    groups = grouped(labelled)
    return [_held(result, groups[result.env][result.label]) for result in labelled]


def _held(result: Result, alike: list[Result]) -> Result:
    """A run that ended before its fellows, as BC's do, keeps its final score at their later evaluations."""
    later = sorted({step for run in alike for step in run.timesteps if step > result.timesteps[-1]})
    if not (result.is_to_end and later):
        return result
    curves = {name: getattr(result, name) for name in ("returns", "lengths", "successes")}
    held = {name: curve and curve + curve[-1:] * len(later) for name, curve in curves.items()}
    return replace(result, timesteps=result.timesteps + later, **held)


def _read_folder(path: Path, seen: set[Path]) -> list[tuple[Result, Settings]]:
    folders = _run_folders(path.absolute())
    new = [folder for folder in folders if folder.resolve() not in seen]
    seen.update(folder.resolve() for folder in new)
    found = [run for folder in new if (run := _read_run(folder)) is not None]
    if not found and len(new) == len(folders):
        raise ValueError(
            f"{path} holds no finished run with an evaluations.npz. Train without a negative --eval-freq to get one."
        )
    return found


def _with_lengths(results: list[Result]) -> list[tuple[Result, Settings]]:
    """A file's labels tell its own runs apart. Their length is all that is left to tell them from another source's."""
    last = {
        (env, label): max(run.timesteps[-1] for run in runs)
        for env, labels in grouped(results).items()
        for label, runs in labels.items()
    }
    return [(result, {"n_timesteps": str(last[result.env, result.label])}) for result in results]


def _read_file(path: Path) -> list[Result]:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > RESULTS_FORMAT:
            raise ValueError(f"it has format {content['format']}, so upgrade sb3-ext")
        return [Result(**run) for run in content["runs"]]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} cannot be read as a results file: {error}") from error


def _run_folders(root: Path) -> list[Path]:
    """Links are followed, and a run that several of them lead to counts once."""
    found, seen = [], set()
    for folder, children, files in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            children.clear()
            continue
        seen.add(real)
        # A real folder goes before a link to it, whose name may not be the Zoo's.
        children.sort(key=lambda child: os.path.islink(os.path.join(folder, child)))
        if "evaluations.npz" in files or (SUMMARY_NAME in files and any(Path(folder).glob("*/args.yml"))):
            found.append(Path(real if os.path.islink(folder) else folder))
    return sorted(found)


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.6g}") for value in values]


def _read_run(folder: Path) -> tuple[Result, Settings] | None:
    summary = read_summary(folder)
    if summary is None:
        models = [model for model in folder.glob("*.zip") if folder.name.startswith(f"{model.stem}_")]
        if (folder / "checkpoints").is_dir() or not models:
            warnings.warn(f"{folder} is not finished, and is left out.", stacklevel=2)
            return None
        summary = {"env": models[0].stem, "algo": folder.parent.name, "seed": None, "seconds": None}
    if not (folder / "evaluations.npz").is_file():
        warnings.warn(f"{folder} was never evaluated, and is left out.", stacklevel=2)
        return None
    job = folder.parent.parent / JOB_NAME
    try:
        with np.load(folder / "evaluations.npz") as evaluations:
            timesteps, returns = evaluations["timesteps"].tolist(), _rounded(evaluations["results"].mean(1))
            lengths, successes = [
                evaluations[name].mean(1).round(digits).tolist() if name in evaluations else None
                for name, digits in (("ep_lengths", 1), ("successes", 3))
            ]
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{folder / 'evaluations.npz'} is damaged: {error}") from error
    record = json.loads(job.read_bytes()) if job.is_file() else {}
    named = summary["env"], summary["algo"], record.get("variant", ""), summary["seed"], summary["seconds"]
    code = record.get("version", UNKNOWN), record.get("commit", UNKNOWN)
    is_to_end = "total_timesteps" in summary and timesteps[-1] == summary["num_timesteps"]
    return Result(*named, timesteps, returns, lengths, successes, *code, is_to_end), read_settings(folder, summary)


def write_results(results: list[Result], path: Path) -> None:
    # A run to a line, so that a new measurement is a small diff.
    runs = [{name: value for name, value in asdict(result).items() if name != "is_to_end"} for result in results]
    lines = ",\n".join(map(json.dumps, runs))
    with atomic_write(path) as file:
        file.write(f'{{"format": {RESULTS_FORMAT}, "runs": [\n{lines}\n]}}\n'.encode())


def grouped(results: list[Result]) -> dict[str, dict[str, list[Result]]]:
    """By environment and then by label, with the seeds in order."""
    groups: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in sorted(results, key=lambda result: (result.env, result.label, result.seed or 0)):
        groups[result.env][result.label].append(result)
    return groups


def common_curves(runs: list[Result], metric: str) -> tuple[np.ndarray, np.ndarray]:
    """The steps at which every run was evaluated, and the (runs, steps) metric there."""
    steps = sorted(set.intersection(*(set(run.timesteps) for run in runs)))
    if not steps:
        raise ValueError(f"The runs of {runs[0].label} on {runs[0].env} were never evaluated at the same step.")
    return np.array(steps), np.array([np.array(run.curve(metric))[np.isin(run.timesteps, steps)] for run in runs])
