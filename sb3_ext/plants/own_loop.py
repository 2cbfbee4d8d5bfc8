"""The books of training with no environment, where the user's own program asks for each action and reports the outcome."""

from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from sb3_ext.common.spaces import Batch, conform, parts, require_within
from sb3_ext.plants.part import Part

# Logs are written at the end of each episode, and this often within one, since a plant may run for good.
LOG_FREQ = 1000
_FLAG, _NUMBER = spaces.Discrete(2), spaces.Box(-np.inf, np.inf, ())


class Outcome(NamedTuple):
    obs: Batch
    action: np.ndarray
    reward: float
    next_obs: Batch
    terminated: bool
    truncated: bool


def same_observation(first: Batch, second: Batch) -> bool:
    return all(np.array_equal(part, parts(second)[key], equal_nan=True) for key, part in parts(first).items())


def is_read(obs: Batch) -> bool:
    return all(np.isfinite(part).all() for part in parts(obs).values())


class OwnLoop(Part):
    """``act`` and ``observe`` take turns."""

    def __init__(self) -> None:
        # The observation of the ``act`` that awaits its ``observe``, and whether a second ``act`` may give that step up.
        self.acted_on: Batch = None
        self.may_skip = True
        # The return and length of the episode so far, and the steps and episodes since the last update.
        self.episode_return, self.episode_length = 0.0, 0
        self.n_steps = self.n_episodes = 0

    def state_dict(self) -> dict:
        """A restart may have lost the step under way."""
        return super().state_dict() | {"may_skip": True}

    def check_turn(self) -> None:
        if self.acted_on is not None and not self.may_skip:
            raise ValueError(
                "act was called twice in a row. Call observe with what came of the last action, or skip_step if that is lost."
            )

    def accept(self, given: Outcome, observation_space: spaces.Space, action_space: spaces.Space) -> Outcome:
        """The step as arrays of the right kinds. One that is refused may be corrected, or given up."""
        if self.acted_on is None:
            raise ValueError("observe was called without an act before it. For steps from elsewhere, use learn_offline.")
        self.may_skip = True
        obs, next_obs = (conform(name, getattr(given, name), observation_space, finite=False) for name in ("obs", "next_obs"))
        # A reward that was worked out from a missing reading is missing too.
        reward = conform("reward", given.reward, _NUMBER, finite=is_read(obs) and is_read(next_obs))
        action, flags = (
            conform("action", given.action, action_space),
            (conform(name, getattr(given, name), _FLAG) for name in given._fields[4:]),
        )
        require_within("action", action[None], action_space)
        if not same_observation(obs, self.acted_on):
            raise ValueError("obs is not the observation that act was last given. Check the order of the arguments.")
        return Outcome(obs, action, float(reward), next_obs, *map(bool, flags))

    def steps_due(self, done: bool, train_freq: TrainFreq) -> int:
        """Count a step. If training is due, returns the steps since the last, and otherwise 0."""
        n_steps, n_episodes = self.n_steps, self.n_episodes = self.n_steps + 1, self.n_episodes + done
        if (n_steps if train_freq.unit == TrainFrequencyUnit.STEP else n_episodes) < train_freq.frequency:
            return 0
        self.n_steps = self.n_episodes = 0
        return n_steps

    def count_reward(self, reward: float, done: bool) -> dict[str, float] | None:
        """Returns the episode's record if it is over."""
        self.episode_return, self.episode_length = self.episode_return + reward, self.episode_length + 1
        if not done:
            return None
        record = {"r": self.episode_return, "l": self.episode_length}
        self.episode_return, self.episode_length = 0.0, 0
        return record
