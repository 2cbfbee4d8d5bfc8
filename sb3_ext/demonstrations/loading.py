"""Finds out what a user means by ``demonstrations``, and reads it."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import parse_env_id
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_ext.common.arguments import refuse_unknown
from sb3_ext.common.extras import import_extra
from sb3_ext.common.pipeline import ObservationPipeline
from sb3_ext.demonstrations import formats
from sb3_ext.demonstrations.checking import checked
from sb3_ext.demonstrations.data import Demonstrations, joined
from sb3_ext.demonstrations.episodes import from_episodes, holds_a_set
from sb3_ext.demonstrations.layouts import flat_layout
from sb3_ext.demonstrations.names import Fields
from sb3_ext.demonstrations.tables.sources import TABLE_SUFFIXES

# A path, a Minari id or dataset, a dict of arrays, a ``Demonstrations``, or a list of those.
DemonstrationsLike = Any

_HDF5_SUFFIXES = (".h5", ".hdf5")
_SHIPPED = Path(__file__).parent / "shipped"
MINARI_ID = re.compile(r"[\w/-]+-v\d+")


def load_demonstrations(source: DemonstrationsLike, env: gym.Env | VecEnv, exact_actions: bool = False) -> Demonstrations:
    """Read demonstrations in any supported format, and check that they fit ``env``.

    They must be raw: as the environment gives them, before ``VecNormalize``, frame stacking and channel reordering.

    :param exact_actions: Refuse any action outside the action space. Otherwise a few are clipped, as SB3's policies' are.
    :param source: A path, a Minari id or data set, a dict of arrays, a replay buffer, a ``Demonstrations`` or "shipped:NAME".
        Or several: a list of those, or a folder of .npz and HDF5 files.
    """
    raw = ObservationPipeline(env).source if isinstance(env, VecEnv) else DummyVecEnv([lambda: env])
    sources = list(_separate(source))
    sets = [_load_one(each, name, raw, exact_actions) for each, name in sources]
    has_actions = [each.actions is not None for each in sets]
    if any(has_actions) and not all(has_actions):
        raise ValueError(f"{sources[has_actions.index(False)][1]}: it has no actions, and the other demonstrations do.")
    return sets[0] if len(sets) == 1 else joined(sets)


def _is_list_of_sets(source: DemonstrationsLike) -> bool:
    """A list of dicts with one episode in each is one set."""
    return isinstance(source, list | tuple) and not all(isinstance(item, Mapping) and not holds_a_set(item) for item in source)


def _separate(source: DemonstrationsLike, name: str = "demonstrations") -> Iterator[tuple[DemonstrationsLike, str]]:
    """Each set that ``source`` holds, with its name for messages."""
    if isinstance(source, list | tuple) and not source:
        raise ValueError(f"{name}: the list is empty.")
    if _is_list_of_sets(source):
        for index, item in enumerate(source):
            yield from _separate(item, f"{name}[{index}]")
    elif isinstance(source, str | os.PathLike) and (files := _files_in(Path(source).expanduser())):
        yield from ((file, str(file)) for file in files)
    else:
        yield source, describe(source, name)


def _files_in(path: Path) -> list[Path]:
    """Those of a folder that is no data set itself."""
    if not path.is_dir() or any((path / name).is_file() for name in ("state.json", "metadata.json", "data/metadata.json")):
        return []
    files = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in (".npz", *_HDF5_SUFFIXES))
    if files and (others := sorted(other.name for other in set(path.glob("[!.]*")) - set(files))):
        warnings.warn(f"{path}: only .npz and HDF5 files are read, so not {', '.join(others[:10])}.", stacklevel=4)
    return files


def _load_one(source: DemonstrationsLike, name: str, raw: VecEnv, exact_actions: bool) -> Demonstrations:
    time_limit = time_limit_of(raw)
    try:
        fields = flat_layout(_read(source, time_limit), raw.observation_space, time_limit)
        demonstrations = checked(fields, raw.observation_space, raw.action_space, exact_actions)
        theirs, ours = demonstrations.env_id, env_id_of(raw)
        # Another version of the same task will do.
        if theirs and ours and parse_env_id(theirs)[:2] != parse_env_id(ours)[:2]:
            raise ValueError(f"it was recorded on {theirs}, not {ours}. To use it anyway, pass its arrays without env_id")
    except (ValueError, gym.error.Error) as error:
        raise ValueError(f"{name}: {str(error).rstrip('.')}.") from error
    summaries = [source.summary] if isinstance(source, Demonstrations) and source.summary else []
    if demonstrations.summary:
        summaries.append(f"{name}: {demonstrations.summary}")
        warnings.warn(summaries[-1], stacklevel=3)
    return replace(demonstrations, summary="\n".join(summaries) or None)


def frame_skip_of(env: VecEnv) -> int:
    """The task's steps in each of the agent's, under the Zoo's ``FrameSkip`` or Atari's."""
    return env.get_attr("_skip", 0)[0] if env.has_attr("_skip") else 1


def time_limit_of(env: VecEnv) -> int | None:
    """In the agent's steps."""
    return -(-env.get_attr("_max_episode_steps", 0)[0] // frame_skip_of(env)) if env.has_attr("_max_episode_steps") else None


def describe(source: DemonstrationsLike, default: str = "demonstrations") -> str:
    """How an error names the data."""
    if isinstance(source, list | tuple) and len(source) == 1:
        return describe(source[0], default)
    return os.fspath(source) if isinstance(source, str | os.PathLike) else getattr(source, "id", default)


def env_id_of(env: VecEnv) -> str | None:
    spec = env.get_attr("spec", 0)[0] if env.has_attr("spec") else None
    return spec and spec.id


def is_named(source: DemonstrationsLike) -> bool:
    """Whether it only names data, and holds none."""
    return all(map(is_named, source)) if isinstance(source, list | tuple) else isinstance(source, str | os.PathLike)


def lasting_name(source: DemonstrationsLike) -> DemonstrationsLike:
    """The same source, but a path is made absolute, so that it holds from any working folder."""
    if is_named(source) and isinstance(source, list | tuple):
        return [lasting_name(item) for item in source]
    if not isinstance(source, str | os.PathLike):
        return source
    path = Path(source).expanduser()
    return str(path.absolute()) if path.exists() else os.fspath(source)


def _read(source: DemonstrationsLike, time_limit: int | None) -> Fields:
    if isinstance(source, Demonstrations):
        return source.fields()
    if isinstance(source, Mapping):
        # One at a time, since an open .npz file would unpickle or refuse ``infos`` when it is touched.
        return formats.read_arrays({name: source[name] for name in source if name != "infos"}, time_limit)
    if isinstance(source, ReplayBuffer):
        return formats.read_replay_buffer(source)
    if isinstance(source, list | tuple):
        return from_episodes(source)
    if hasattr(source, "iterate_episodes"):
        return formats.read_minari(source)
    if not isinstance(source, str | os.PathLike):
        raise ValueError(
            f"give a path, a Minari id or dataset, a replay buffer or a dict of arrays, not a {type(source).__name__}"
        )
    return _read_path(_locate(os.fspath(source)), time_limit)


def _read_path(path: Path, time_limit: int | None) -> Fields:
    if path.is_file():
        if path.suffix.lower() in TABLE_SUFFIXES:
            raise ValueError("a table's columns must be named: use Demonstrations.from_table, or sb3-ext convert")
        return (formats.read_hdf5 if path.suffix.lower() in _HDF5_SUFFIXES else formats.read_npz)(path, time_limit)
    if (path / "state.json").is_file():
        return formats.read_hugging_face(path, time_limit)
    for folder in (path / "data", path):
        if (folder / "metadata.json").is_file():
            return formats.read_minari(formats.open_minari(folder))
    raise ValueError(
        "this folder is neither a Minari dataset nor one split of a Hugging Face dataset, and holds no .npz or HDF5 file. "
        "A folder of tables is read by Demonstrations.from_table"
    )


def _locate(name: str) -> Path:
    path = Path(name).expanduser()
    if name.startswith("shipped:"):
        refuse_unknown([name], (f"shipped:{file.stem}" for file in _SHIPPED.iterdir()), "sb3-ext")
        return _SHIPPED / f"{name.removeprefix('shipped:')}.npz"
    if path.exists():
        return path
    if not MINARI_ID.fullmatch(name):
        raise FileNotFoundError(f"The demonstrations {path.absolute()} do not exist.")
    path = Path(import_extra("minari", "minari").storage.get_dataset_path(name))
    if not path.exists():
        raise FileNotFoundError(f"{name} is neither a file nor a local Minari dataset. To fetch one: minari download {name}")
    return path
