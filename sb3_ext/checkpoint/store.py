"""Checkpoint files: their format, which of them are kept, and the lock that gives a run one writer."""

import io
import json
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import cloudpickle
import numpy as np
from filelock import FileLock, Timeout
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.common.arguments import plain_numbers
from sb3_ext.common.files import PARTIAL_SUFFIX, atomic_write
from sb3_ext.common.safeguards import clean_optimizers

CHECKPOINT_FORMAT = 4
# Large arrays pass through memory in pieces of this size.
_CHUNK_BYTES = 1 << 20
_NAME = re.compile(r"step_(\d+)\.ckpt")


class CheckpointError(RuntimeError):
    """A run cannot be saved or resumed."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that was found whole: its manifest, and the model as SB3 saves it. The rest is read on demand.

    :param damaged: Newer checkpoints that were passed over.
    """

    path: Path
    manifest: dict[str, Any]
    model: bytes
    damaged: tuple[Path, ...]

    @property
    def n_workers(self) -> int:
        return self.manifest.get("n_workers", 1)

    def attachment(self, name: str) -> Iterator[bytes]:
        with zipfile.ZipFile(self.path) as archive, archive.open(name) as member:
            yield from read_chunks(member)

    def state(self) -> dict[str, Any]:
        with zipfile.ZipFile(self.path) as archive, archive.open("state.pkl") as member:
            return pickle.load(member)

    def fill(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Read the stored arrays into those of the same names."""
        with zipfile.ZipFile(self.path) as archive:
            for name in self.manifest.get("arrays", ()):
                if name not in arrays or archive.getinfo(name).file_size != arrays[name].nbytes:
                    raise CheckpointError(f"{name} in {self.path} does not fit the replay buffer that the model builds.")
                with archive.open(name) as member:
                    for chunk in _chunks(arrays[name]):
                        member.readinto(chunk)  # type: ignore[attr-defined]

    def set_damaged_aside(self) -> None:
        for path in self.damaged:
            path.replace(path.with_suffix(".damaged"))


def read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk


def _chunks(array: np.ndarray) -> Iterator[memoryview]:
    flat = array.reshape(-1).view(np.uint8).data
    return (flat[start : start + _CHUNK_BYTES] for start in range(0, len(flat), _CHUNK_BYTES))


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

    def write(
        self,
        model: BaseAlgorithm,
        manifest: dict[str, Any],
        state: dict[str, Any],
        keep: int,
        arrays: Mapping[str, np.ndarray],
        attachments: Mapping[str, Iterable[bytes]],
    ) -> Path:
        """Add a checkpoint, and only then drop all but the last ``keep``."""
        path = self.folder / f"step_{model.num_timesteps}.ckpt"
        manifest = (
            {"format": CHECKPOINT_FORMAT}
            | plain_numbers(manifest)
            | {"arrays": list(arrays), "attachments": list(attachments)}
        )
        clean_optimizers(model)
        model.save(saved_model := io.BytesIO())
        with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr("manifest.json", json.dumps(manifest, indent=1))
            archive.writestr("model.zip", saved_model.getvalue())
            with archive.open("state.pkl", "w", force_zip64=True) as member:
                cloudpickle.dump(state, member)
            streams: dict[str, Iterable[Any]] = {name: _chunks(array) for name, array in arrays.items()}
            for name, chunks in (streams | dict(attachments)).items():
                with archive.open(name, "w", force_zip64=True) as member:
                    for chunk in chunks:
                        member.write(chunk)
        for old in self.paths()[:-keep]:
            old.unlink()
        return path

    def claim_latest(self) -> Checkpoint:
        """Lock the run and read its newest whole checkpoint. Newer, damaged ones are reported."""
        if not self.paths():
            raise CheckpointError(
                f"{self.run_folder} holds no checkpoint. Give the folder of one run, such as logs/sac/Pendulum-v1_1."
            )
        self.lock()
        damaged: list[Path] = []
        for path in reversed(self.paths()):
            try:
                return _read(path, tuple(damaged))
            except (CheckpointError, PermissionError, MemoryError):
                self.unlock()
                raise
            except Exception as error:
                # A damaged header makes zipfile raise almost anything: it may read as encrypted, or as compressed.
                warnings.warn(f"{path} is damaged ({error}). Trying the checkpoint before it.", stacklevel=2)
                damaged.append(path)
        self.unlock()
        raise CheckpointError(f"Every checkpoint in {self.folder} is damaged.")


def _read(path: Path, damaged: tuple[Path, ...]) -> Checkpoint:
    with zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read("manifest.json"))
        if manifest["format"] > CHECKPOINT_FORMAT:
            raise CheckpointError(f"{path} has checkpoint format {manifest['format']}: upgrade sb3-ext to resume it.")
        listed = {"state.pkl", *manifest.get("arrays", ()), *manifest.get("attachments", ())}
        if lost := listed - set(archive.namelist()) or archive.testzip():
            raise zipfile.BadZipFile(f"{lost} cannot be read")
        return Checkpoint(path, manifest, archive.read("model.zip"), damaged)
