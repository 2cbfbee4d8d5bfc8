"""Episodes in memory, and the two ways of storing them."""

import shutil
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from sb3_ext.common.extras import import_extra
from sb3_ext.common.files import atomic_write
from sb3_ext.common.spaces import Batch, concatenate, map_parts, parts, take
from sb3_ext.demonstrations.tables.csv_file import Notation
from sb3_ext.demonstrations.tables.names import Columns
from sb3_ext.demonstrations.tables.steps import Roles, read_table

DEMONSTRATIONS_FORMAT = 1


@dataclass(frozen=True, eq=False)
class Demonstrations:
    """N whole episodes of T steps in all, laid end to end, in the environment's own units.

    :param observations: (T, ...): what was seen before each action.
    :param terminations: (T,): the step ended the task.
    :param truncations: (T,): the episode stopped after this step for another reason. Never true with the former.
    :param final_observations: (N, ...): what was seen after each episode's last action.
    :param env_id: The environment that they came from.
    :param actions: (T, ...), or None if only the states are known.
    :param rewards: (T,), or None.
    :param missing_finals: (T,), if only some final observations are known: the step ends an episode whose own is a filler.
    :param summary: How many steps were kept when the data was read, and what was dropped where.
    """

    observations: Batch
    actions: np.ndarray | None
    terminations: np.ndarray
    truncations: np.ndarray
    rewards: np.ndarray | None = None
    final_observations: Batch | None = None
    env_id: str | None = None
    missing_finals: np.ndarray | None = None
    summary: str | None = None

    @classmethod
    def from_table(
        cls,
        source: Any,
        observations: Columns | Mapping[str, Columns],
        actions: Columns | None = None,
        reward: str | None = None,
        episode: str | None = None,
        terminated: str | None = None,
        truncated: str | None = None,
        *,
        time: Columns | Literal[False] | None = None,
        next_observations: Columns | Mapping[str, Columns] | None = None,
        bad_values: Sequence[float] | None = None,
        fill_gaps: int = 0,
        dayfirst: bool | None = None,
        date_format: str | None = None,
        sep: str | None = None,
        decimal: str | None = None,
        thousands: str | None = None,
        encoding: str | None = None,
        skiprows: int = 0,
    ) -> "Demonstrations":
        """Read logs with a row for each step: what was seen, what was then done, and the reward that followed.

        Rows are put in the order of time, and the data is split at gaps and bad rows. ``summary`` says where.

        :param source: A CSV or Parquet file, a folder of them, a pattern, a DataFrame, or a list of those.
        :param observations: Names of columns, in the order of the observation. For a Dict space, a dict of such lists.
        :param episode: A label that differs between episodes. Without it, only the two flags, gaps and bad rows end them.
        :param terminated: True on a step that ended the task, as a safety trip does.
        :param truncated: True on a step after which the log breaks off for another reason.
        :param time: The column of timestamps, or those of a date and a time of day. By default, an obvious one is used.
            With False, each row is taken to follow the one above.
        :param next_observations: For a table of transitions, as ``observations``. By default, they are the next row's.
        :param bad_values: The numbers that stand for "no data", in place of the usual ones such as -9999.
        :param fill_gaps: Up to this many missing or bad samples in a row are interpolated, and do not split the data.
        :param dayfirst: Whether 01/02/2024 is in February, if no date in the table shows that.
        :param date_format: As in ``pandas.read_csv``, like the rest. Only unusual timestamps need it.
        :param sep: By default it is found from the header.
        :param decimal: By default it is found from the numbers, where they leave no doubt.
        :param thousands: By default there is no such mark.
        :param encoding: By default UTF-8.
        :param skiprows: The number of lines to leave out at the top. A title needs this only if it looks like a table.
        """
        roles = Roles(observations, next_observations, actions, reward, terminated, truncated)
        notation = Notation(sep, decimal, thousands, encoding, skiprows)
        return cls(**read_table(source, roles, episode, time, (dayfirst, date_format), bad_values, fill_gaps, notation))

    def __len__(self) -> int:
        return len(self.terminations)

    @property
    def ends(self) -> np.ndarray:
        """(N,): one past each episode's last step."""
        return np.flatnonzero(self.terminations | self.truncations) + 1

    @property
    def ages(self) -> np.ndarray:
        """(T,): the number of steps since the episode began."""
        lengths = np.diff(self.ends, prepend=0)
        return np.arange(len(self)) - np.repeat(self.ends - lengths, lengths)

    @property
    def has_outcome(self) -> np.ndarray:
        """(T,): false where an episode timed out and its final observation is missing."""
        return ~(self.truncations & self._lacks_final)

    @property
    def _lacks_final(self) -> np.ndarray:
        if self.final_observations is None:
            return self.terminations | self.truncations
        return np.zeros(len(self), bool) if self.missing_finals is None else self.missing_finals

    def finals(self) -> Batch:
        """(N, ...): the final observations. Where one is missing, the last step is taken to go on as the one before did."""
        if self.final_observations is not None and self.missing_finals is None:
            return self.final_observations
        last = self.ends - 1
        now, before = take(self.observations, last), take(self.observations, last - (self.ages[last] > 0))
        guessed = map_parts(lambda part, earlier: 2 * part - earlier if part.dtype.kind == "f" else part, now, before)
        if self.final_observations is None:
            return guessed
        is_missing = self._lacks_final[last]
        return map_parts(lambda guess, given: np.where(is_missing, guess.T, given.T).T, guessed, self.final_observations)

    @property
    def next_observations(self) -> Batch:
        """(T, ...): what was seen after each action."""

        def shifted(steps: np.ndarray, finals: np.ndarray) -> np.ndarray:
            following = np.roll(steps, -1, 0)
            following[self.ends - 1] = finals
            return following

        return map_parts(shifted, self.observations, self.finals())

    def fields(self) -> dict[str, Any]:
        """The flat layout, with each final observation after its episode's others."""
        observations = self.observations
        if self.final_observations is not None:
            observations = map_parts(
                lambda steps, last: np.insert(steps, self.ends, last, 0), observations, self.final_observations
            )
        fields = {f"observations.{key}".removesuffix("."): part for key, part in parts(observations).items()}
        others = ("actions", "rewards", "terminations", "truncations", "missing_finals", "env_id")
        fields |= {name: getattr(self, name) for name in others}
        return {name: value for name, value in fields.items() if value is not None}

    def save(self, path: str | Path) -> None:
        """Write an ``.npz`` file. An existing one is replaced only once the new one is whole."""
        with atomic_write(Path(path)) as file:
            np.savez_compressed(file, sb3_ext_format=DEMONSTRATIONS_FORMAT, **self.fields())

    def save_minari(
        self, dataset_id: str, observation_space: spaces.Space, action_space: spaces.Space, spec: EnvSpec | None = None
    ) -> None:
        """Add a dataset to the local Minari store. Images are stored without loss."""
        if self.actions is None or self.rewards is None or self._lacks_final.any():
            raise ValueError("A Minari dataset needs actions, rewards and final observations.")
        minari = import_extra("minari", "minari")
        episodes = []
        for index, (start, end) in enumerate(zip([0, *self.ends], self.ends, strict=False)):
            steps = slice(start, end)
            seen = concatenate([take(self.observations, steps), take(self.final_observations, [index])])
            others = {name: getattr(self, name)[steps] for name in ("actions", "rewards", "terminations", "truncations")}
            episodes.append(minari.data_collector.EpisodeBuffer(observations=seen, **others))
        with warnings.catch_warnings():
            # It asks for an author, a link and other details that only a published dataset needs.
            warnings.filterwarnings("ignore", ".*is set to None|.*env_spec is None")
            spaces_ = {"observation_space": observation_space, "action_space": action_space}
            folder = Path(minari.storage.get_dataset_path(dataset_id))
            existed = folder.exists()
            try:
                minari.create_dataset_from_buffers(dataset_id, episodes, _storable(spec), **spaces_, jpeg_encoding=False)
            except BaseException:
                if not existed:
                    shutil.rmtree(folder, ignore_errors=True)
                raise


def joined(sets: Sequence[Demonstrations]) -> Demonstrations:
    """The episodes of all the sets, one after the other. They have actions or rewards only if each set does."""
    fields: dict[str, Any] = {}
    for name in ("observations", "actions", "rewards", "terminations", "truncations"):
        values = [getattr(each, name) for each in sets]
        fields[name] = None if any(value is None for value in values) else concatenate(values)
    if any(each.final_observations is not None for each in sets):
        missing = np.concatenate([each._lacks_final for each in sets])
        fields["final_observations"] = concatenate([each.finals() for each in sets])
        fields["missing_finals"] = missing if missing.any() else None
    summary = "\n".join(each.summary for each in sets if each.summary) or None
    return Demonstrations(**fields, env_id=sets[0].env_id, summary=summary)


def _storable(spec: EnvSpec | None) -> EnvSpec | None:
    """Minari keeps the environment as JSON, which holds the name of a class but not the class."""
    if spec is None:
        return None
    if callable(creator := spec.entry_point):
        name = getattr(creator, "__qualname__", "<none>")
        if "<" in name or creator.__module__ == "__main__":
            return None
        spec = replace(spec, entry_point=f"{creator.__module__}:{name}")
    try:
        spec.to_json()
    except (TypeError, ValueError):
        return None
    return spec
