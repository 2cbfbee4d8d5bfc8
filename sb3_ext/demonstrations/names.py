"""The names under which people save the arrays of episodes."""

from collections.abc import Mapping
from typing import Any

Fields = dict[str, Any]

NAMES = {
    "observations": ("obs", "observation", "states", "state"),
    "next_observations": ("next_obs", "next_observation", "next_states", "next_state"),
    "actions": ("acts", "action"),
    "rewards": ("rews", "reward"),
    "terminations": ("terminals", "terminated", "is_terminal"),
    "truncations": ("timeouts", "truncated", "time_outs"),
    # These do not say whether the task ended or the time ran out.
    "dones": ("done", "terminal"),
    "episode_starts": ("episode_start",),
    # These two also say that there may be a row for each observation, as in RLDS and Dreamer.
    "is_first": (),
    "is_last": (),
    "episode_ids": ("episode", "episodes", "episode_id", "episode_index", "episode_number", "traj_id", "trajectory_id"),
    "episode_lengths": ("lengths", "ep_lengths"),
    "episode_ends": (),
    "mask": ("valid", "attention_mask"),
    "missing_finals": (),
}
CANONICAL = {other: name for name, others in NAMES.items() for other in (name, *others)}


def renamed(fields: Mapping[str, Any]) -> Fields:
    result: Fields = {}
    for given, value in fields.items():
        stem, dot, key = str(given).partition(".")
        # Ours wins over a synonym, which then counts as an array that is not understood.
        name = CANONICAL.get(stem, stem) + dot + key
        if name != given and (name in fields or name in result):
            name = str(given)
        if isinstance(value, Mapping) and name.endswith("observations"):
            result |= {f"{name}.{key}": part for key, part in value.items()}
        elif isinstance(value, list | tuple) and value and isinstance(value[0], Mapping) and name.endswith("observations"):
            result |= {f"{name}.{key}": [step.get(key) for step in value] for key in value[0]}
        else:
            result[name] = value
    return result


def is_per_step(name: str) -> bool:
    return name.partition(".")[0] in NAMES and name not in ("episode_lengths", "episode_ends")


def observation_names(fields: Fields, prefix: str = "") -> list[str]:
    """One for each entry of a Dict observation. With "next_", those of the next observations."""
    return [name for name in fields if name.partition(".")[0] == f"{prefix}observations"]
