"""Checkpoint files: their format, which of them are kept, and the lock that gives a run one writer."""

import io
import json
import pickle
import re
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
from filelock import FileLock, Timeout
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.common.files import PARTIAL_SUFFIX, atomic_write

CHECKPOINT_FORMAT = 1
_NAME = re.compile(r"step_(\d+)\.ckpt")


class CheckpointError(RuntimeError):
    """A run cannot be saved or resumed."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint as read: the manifest, the model as SB3 saves it, and all other state."""

    path: Path
    manifest: dict[str, Any]
    model: bytes
    pickled_state: bytes

    def state(self) -> dict[str, Any]:
        return pickle.loads(self.pickled_state)


class CheckpointStore:
    """The ``checkpoints`` folder of a run."""

    def __init__(self, run_folder: str | Path) -> None:
        self.run_folder = Path(run_folder).absolute()
        self.folder = self.run_folder / "checkpoints"
        self._lock: Any = None

    def paths(self) -> list[Path]:
        """Oldest first."""
        matches = ((_NAME.fullmatch(path.name), path) for path in self.folder.glob("*.ckpt"))
        return [path for _, path in sorted((int(match[1]), path) for match, path in matches if match)]

    def lock(self) -> None:
        """Claim the run for this process. The system frees the claim when the process dies."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self.folder / ".lock", timeout=0, is_singleton=True, thread_local=False)
        try:
            self._lock.acquire()
        except Timeout:
            raise CheckpointError(f"{self.run_folder} is being trained by another process. Stop that one first.") from None
        for folder in (self.folder, self.run_folder):
            for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.release(force=True)

    def write(self, model: BaseAlgorithm, manifest: dict[str, Any], state: dict[str, Any], keep: int) -> Path:
        """Add a checkpoint, and only then drop all but the last ``keep``."""
        path = self.folder / f"step_{model.num_timesteps}.ckpt"
        saved_model = io.BytesIO()
        model.save(saved_model)
        with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr("manifest.json", json.dumps({"format": CHECKPOINT_FORMAT} | manifest, indent=1))
            archive.writestr("model.zip", saved_model.getvalue())
            with archive.open("state.pkl", "w", force_zip64=True) as member:
                cloudpickle.dump(state, member)
        for old in self.paths()[:-keep]:
            old.unlink()
        return path

    def claim_latest(self) -> Checkpoint:
        """Lock the run and read its newest whole checkpoint. Newer, damaged ones are reported and set aside."""
        if not self.paths():
            raise CheckpointError(
                f"{self.run_folder} holds no checkpoint. Give the folder of one run, such as logs/sac/Pendulum-v1_1."
            )
        self.lock()
        damaged: list[Path] = []
        for path in reversed(self.paths()):
            try:
                checkpoint = _read(path)
            except (zipfile.BadZipFile, KeyError, EOFError, OSError, NotImplementedError) as error:
                warnings.warn(f"{path} is damaged ({error}). Trying the checkpoint before it.", stacklevel=2)
                damaged.append(path)
                continue
            for skipped in damaged:
                skipped.replace(skipped.with_suffix(".damaged"))
            return checkpoint
        self.unlock()
        raise CheckpointError(f"Every checkpoint in {self.folder} is damaged.")


def _read(path: Path) -> Checkpoint:
    # Reading a member checks its CRC.
    with zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read("manifest.json"))
        if manifest["format"] > CHECKPOINT_FORMAT:
            raise CheckpointError(f"{path} has checkpoint format {manifest['format']}: upgrade sb3-ext to resume it.")
        return Checkpoint(path, manifest, archive.read("model.zip"), archive.read("state.pkl"))
