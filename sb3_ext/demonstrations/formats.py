"""Reads each stored format into the flat layout: a dict of named arrays. Nothing is unpickled."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_ext.common.extras import import_extra
from sb3_ext.common.spaces import concatenate, map_parts, parts, take
from sb3_ext.demonstrations.data import DEMONSTRATIONS_FORMAT
from sb3_ext.demonstrations.names import CANONICAL, Fields

MAX_BYTES = 2 * 1024**3

_FLAT = ("observations", "actions", "rewards", "terminations", "truncations", "env_id", "sb3_ext_format")
_IMITATION = ("obs", "acts", "rews", "terminal", "indices")


def _refuse_size(n_bytes: int) -> None:
    if n_bytes > MAX_BYTES:
        raise ValueError(f"it holds {n_bytes / 1024**3:.1f} GiB, and the limit is {MAX_BYTES / 1024**3:g}. Use fewer episodes")


def _is_known(name: str) -> bool:
    return name.partition(".")[0] in (*_FLAT, *_IMITATION, *CANONICAL)


def read_hdf5(path: Path, time_limit: int | None) -> Fields:
    """D4RL's layout: a dataset for each array, and a group for the entries of a Dict observation."""
    h5py = import_extra("h5py", "hdf5")
    try:
        with h5py.File(path, "r") as file:

            def own(group: Any) -> dict[str, Any]:
                """A link or external storage could lead to any other file."""
                held = {name: group[name] for name in group if isinstance(group.get(name, getlink=True), h5py.HardLink)}
                return {
                    name: item
                    for name, item in held.items()
                    if not (getattr(item, "external", None) or getattr(item, "is_virtual", False))
                }

            items = own(file)
            for name in [name for name, item in items.items() if isinstance(item, h5py.Group) and _is_known(name)]:
                items |= {f"{name}.{key}": item for key, item in own(items.pop(name)).items()}
            arrays = {name: item for name, item in items.items() if isinstance(item, h5py.Dataset)}
            wanted = {name: item for name, item in arrays.items() if _is_known(name) or item.ndim == 1}
            _refuse_size(sum(item.nbytes for item in wanted.values()))
            return read_arrays(dict.fromkeys(items) | {name: item[()] for name, item in wanted.items()}, time_limit)
    except OSError as error:
        raise ValueError(f"it is empty, cut off or not an HDF5 file ({error})") from error


def read_npz(path: Path, time_limit: int | None) -> Fields:
    try:
        with (
            zipfile.ZipFile(path) as index,
            path.open("rb") as file,
            np.lib.npyio.NpzFile(file, allow_pickle=False) as archive,
        ):
            sizes = {info.filename.removesuffix(".npy"): info.file_size for info in index.infolist()}
            names = [name for name in archive.files if _is_known(name)]
            _refuse_size(sum(sizes[name] for name in names))
            fields: Fields = dict.fromkeys(archive.files) | {name: _member(archive, name) for name in names}
            # Any other array with one number for each step may mark episodes.
            n_steps = max((len(array) for array in fields.values() if np.ndim(array) > 0), default=0)
            for name in (name for name in archive.files if name not in names and sizes[name] <= 8 * n_steps + 1024):
                with contextlib.suppress(ValueError):
                    fields[name] = archive[name]
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"it is empty, cut off or not an .npz file ({error})") from error
    return read_arrays(fields, time_limit)


def _member(archive: Mapping[str, np.ndarray], name: str) -> np.ndarray:
    try:
        return archive[name]
    except (ValueError, MemoryError) as error:
        advice = "Save arrays of numbers, with one array observations.KEY for each entry of a Dict observation"
        raise ValueError(f"{name} is damaged, or holds pickled objects, which are never read ({error}). {advice}") from error


def read_arrays(fields: Mapping[str, Any], time_limit: int | None) -> Fields:
    """The flat layout as it is, or imitation's turned into it."""
    if (version := int(fields.get("sb3_ext_format", 0))) > DEMONSTRATIONS_FORMAT:
        raise ValueError(f"it has demonstration format {version}: upgrade sb3-ext")
    if not {"obs", "acts", "indices", "terminal"} <= fields.keys():
        return dict(fields)
    lengths = np.diff(np.ravel(fields["indices"]), prepend=0, append=len(np.atleast_1d(fields["acts"]))).astype(int)
    flat = {"observations": fields["obs"], "actions": fields["acts"], "rewards": fields.get("rews")}
    return flat | _imitation_ends(lengths, np.ravel(fields["terminal"]), time_limit)


def _imitation_ends(lengths: np.ndarray, terminal: np.ndarray, time_limit: int | None) -> Fields:
    if len(terminal) != len(lengths):
        raise ValueError(f"terminal has shape {terminal.shape}, but the episodes need ({len(lengths)},)")
    if lengths.min() < 1:
        raise ValueError(f"episode {lengths.argmin()} has no steps, so the data is empty or cut off")
    # imitation marks time-outs as terminal too. Only their length tells them apart.
    terminated = terminal.astype(bool) & (lengths < (time_limit or np.inf))
    flags = np.zeros((2, lengths.sum()), bool)
    flags[:, lengths.cumsum() - 1] = terminated, ~terminated
    return {"terminations": flags[0], "truncations": flags[1]}


def _joined(name: str, episodes: Iterable[Any]) -> np.ndarray:
    try:
        return np.concatenate(list(episodes))
    except ValueError as error:
        raise ValueError(f"{name} differs in shape between episodes ({error})") from error


def _stored_type(feature: Any) -> Any:
    while hasattr(feature, "feature"):
        feature = feature.feature
    name = getattr(feature, "dtype", "")
    return np.dtype(name) if name.startswith(("bool", "int", "uint", "float")) else None


def read_hugging_face(folder: Path, time_limit: int | None) -> Fields:
    """imitation's ``datasets`` folder, with a row per episode."""
    datasets = import_extra("datasets", "datasets")
    _refuse_size(sum(file.stat().st_size for file in folder.glob("*.arrow")))
    try:
        # Absolute, so that it cannot be taken for a URL.
        table = datasets.Dataset.load_from_disk(str(folder.absolute()))
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise ValueError(f"it is empty, cut off or damaged ({error})") from error
    if missing := {"obs", "acts", "terminal"} - set(table.column_names):
        raise ValueError(f"it has no column {min(missing)}, only {', '.join(table.column_names)}")
    # Left to itself, it would turn pictures into 64-bit integers, at eight times their size.
    columns = {
        name: table.select_columns([name]).with_format("numpy", dtype=_stored_type(table.features[name]))[:][name]
        for name in _IMITATION
        if name in table.column_names
    }
    lengths = np.array([len(actions) for actions in columns["acts"]])
    names = {"observations": "obs", "actions": "acts", "rewards": "rews"}
    flat = {ours: _joined(theirs, columns[theirs]) for ours, theirs in names.items() if theirs in columns}
    return flat | _imitation_ends(lengths, columns["terminal"], time_limit)


def open_minari(folder: Path) -> Any:
    """The dataset whose ``metadata.json`` is in this folder."""
    minari = import_extra("minari", "minari")
    metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise ValueError("it stores no spaces, so Minari would run the code that it names. If you trust it, pass the dataset")
    return minari.MinariDataset(folder)


def read_minari(dataset: Any) -> Fields:
    leaves = [*parts(dataset.observation_space).values(), dataset.action_space]
    if any(isinstance(space, spaces.Dict | spaces.Tuple | spaces.Text) for space in leaves):
        raise ValueError(f"its spaces are nested or hold text: {dataset.observation_space} and {dataset.action_space}")
    _refuse_size(int(dataset.total_steps) * sum(int(np.prod(space.shape)) * space.dtype.itemsize for space in leaves))
    try:
        episodes = list(dataset.iterate_episodes())
    except (OSError, KeyError) as error:
        raise ValueError(f"it is cut off or damaged ({error})") from error
    if not episodes:
        raise ValueError("it has no episodes")
    fields: Fields = {
        name: _joined(name, (getattr(episode, name) for episode in episodes))
        for name in ("actions", "rewards", "terminations", "truncations")
    }
    # A recording may have stopped in the middle of an episode.
    fields["truncations"][np.cumsum([len(episode) for episode in episodes]) - 1] = True
    for key in parts(dataset.observation_space):
        name = f"observations.{key}".removesuffix(".")
        fields[name] = _joined(name, (parts(episode.observations)[key] for episode in episodes))
    return fields | {"env_id": dataset.env_spec and dataset.env_spec.id}


def read_replay_buffer(buffer: ReplayBuffer) -> Fields:
    """Each environment's steps, oldest first, with the actions back in the environment's units."""
    rows = (
        np.arange(buffer.pos + (buffer.optimize_memory_usage and buffer.full) - buffer.size(), buffer.pos) % buffer.buffer_size
    )
    if len(rows) == 0:
        raise ValueError("the replay buffer is empty")

    def flat(stored: Any, rows: np.ndarray = rows) -> Any:
        return concatenate([take(stored, (rows, env)) for env in range(buffer.n_envs)])

    space, observations = buffer.action_space, flat(buffer.observations)
    actions = flat(buffer.actions).reshape(-1, *(space.shape or ()))
    if isinstance(space, spaces.Box):
        actions = space.low + (actions + 1) / 2 * (space.high - space.low)
    dones, timeouts = flat(buffer.dones) > 0, flat(buffer.timeouts) > 0
    cut = np.arange(len(dones)) % len(rows) == len(rows) - 1
    fields = {
        "actions": actions,
        "rewards": flat(buffer.rewards),
        "terminations": dones & ~timeouts,
        "truncations": timeouts | cut,
    }
    # With optimize_memory_usage, the next episode's first observation has overwritten each final one.
    following = {} if buffer.optimize_memory_usage else {"next_observations": flat(buffer.next_observations)}
    return fields | {"observations": map_parts(np.asarray, observations)} | following
