"""Reads the replay buffer as sequences of states, which never cross the end of an episode, a gap or a bad reading."""

from typing import NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from torch import Tensor

from sb3_ext.common.replay import has_outcome
from sb3_ext.offpolicy.transitions import RealData, Transitions
from sb3_ext.plants.part import Part
from sb3_ext.plants.readings import bad_readings
from sb3_ext.plants.task import Task

# A fit reads at most this many steps, and this many numbers of their states, so that its cost stops growing with the buffer.
# The older steps then come in blocks.
MAX_FIT_DATA, MAX_FIT_NUMBERS, BLOCK = 100_000, 2**25, 250
# Held-out stretches grow with the data, up to this many steps.
HELD_OUT_STRETCH = 32


class Ledger(Part):
    """What is known of the buffer's rows. They are numbered in the order in which they came, whatever was overwritten.

    A regime is a plant together with a reward. Steps teach the dynamics while their plant is the present one, and the
    reward while their regime is.
    """

    def __init__(self) -> None:
        self.n_rows = 0
        # The steps that were ever learned from, and those since the last fit.
        self.n_seen = self.n_new = 0
        # The first row of each stretch with its regime, and each regime's plant.
        self.stretches, self.plants = [[0, 0]], [0]
        # The steps that touch a bad reading, as row · n_envs + environment.
        self.bad: list[int] = []

    @property
    def regime(self) -> int:
        return self.stretches[-1][1]

    def count(self, buffer: ReplayBuffer) -> None:
        """Take note of the rows that have entered the buffer, or that a load has left behind."""
        n_rows = buffer.pos
        if buffer.full:
            known = max(self.n_rows, buffer.buffer_size)
            n_rows = known + (buffer.pos - known) % buffer.buffer_size
        n_added = (n_rows - self.n_rows) * buffer.n_envs
        self.n_rows, self.n_seen, self.n_new = n_rows, self.n_seen + max(n_added, 0), max(self.n_new + n_added, 0)
        if n_added < 0:
            self.bad = [index for index in self.bad if index < n_rows * buffer.n_envs]
            self.enter(self.regime, min(n_rows, self.stretches[-1][0]))

    def enter(self, regime: int, first_row: int) -> None:
        """The rows from this one on belong to that regime."""
        self.stretches = [*(stretch for stretch in self.stretches if stretch[0] < first_row), [first_row, regime]]

    def renumber(self, n_rows: int, n_envs: int) -> None:
        """The newest ``n_rows`` have moved to the start of another buffer."""
        shift, self.n_rows = self.n_rows - n_rows, n_rows
        self.stretches = [[max(first - shift, 0), regime] for first, regime in self.stretches]
        self.bad = [index - shift * n_envs for index in self.bad]

    def unfold(self, n_envs: int) -> None:
        """The steps of several environments have become those of one, stretch by stretch."""
        self.n_rows, self.bad = self.n_rows * n_envs, []
        self.stretches = [[first * n_envs, regime] for first, regime in self.stretches]

    def spans(self, oldest: int, with_rewards: bool = False) -> np.ndarray:
        """(n, 2) starts and stops of the rows that are in use, from the ``oldest`` on."""
        stops = [first for first, _ in self.stretches[1:]] + [self.n_rows]
        spans = [
            (max(first, oldest), max(stop, oldest))
            for (first, regime), stop in zip(self.stretches, stops, strict=True)
            if (regime == self.regime if with_rewards else self.plants[regime] == self.plants[self.regime])
        ]
        return np.array(spans)


class Sequences(NamedTuple):
    """Real steps with states for observations, one environment's after another's.

    :param ages: How many steps right before each belong to its sequence.
    :param rows: Their numbers in the ``Ledger``.
    :param is_priced: Whether the reward is one that would be paid today.
    :param has_outcome: Whether the next observation is known. Only a termination is kept without it.
    """

    steps: Transitions
    ages: Tensor
    rows: Tensor
    is_priced: Tensor
    has_outcome: Tensor

    def take(self, mask: Tensor) -> "Sequences":
        return Sequences(self.steps.take(mask), *(field[mask] for field in self[1:]))

    def newest(self, n: int) -> "Sequences":
        """About ``n`` steps."""
        return self if len(self.rows) <= n else self.take(self.rows >= self.rows.topk(n).values[-1])

    def renumbered(self) -> "Sequences":
        """After a ``take``: with ages that count only the steps which are left."""
        follows = ((self.ages.diff() == 1) & (self.rows.diff() == 1)).cpu().numpy()
        return self._replace(ages=th.as_tensor(ages_of(np.append(False, follows)), device=self.ages.device))

    def ahead(self) -> Tensor:
        """How many of the steps from each one on follow each other."""
        is_last = np.append((self.ages[1:] == 0).cpu().numpy(), True)
        return th.as_tensor(ages_of(~is_last[::-1])[::-1] + 1, device=self.ages.device)

    def is_held_out(self, ratio: float) -> Tensor:
        """Some of the steps, and never all. Neighbouring steps tell much of each other, so they are held out together."""
        is_held = held_out(self.rows, ratio)
        if is_held.all() or not is_held.any():
            return th.arange(len(is_held), device=is_held.device) < max(round(ratio * len(is_held)), 1)
        return is_held


def held_out(rows: Tensor, ratio: float) -> Tensor:
    """Which rows lie in the held-out stretches. They are short while there is little data, and the same for good."""
    period, rows = HELD_OUT_STRETCH / ratio, rows.double()
    knee = (period / 6) ** 2
    return th.where(rows < knee, rows.sqrt() / 3, period / 18 + (rows - knee) / period) % 1 >= 1 - ratio


def ages_of(follows: np.ndarray) -> np.ndarray:
    """For each of some steps, the length of the run before it, from whether each follows the one before."""
    index = np.arange(len(follows))
    return index - np.maximum.accumulate(np.where(follows, 0, index))


def _rows_at(spans: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The rows at these places in the spans, laid end to end."""
    ends = np.diff(spans)[:, 0].cumsum()
    span = np.searchsorted(ends, places, side="right")
    return spans[span, 1] - (ends[span] - places)


class Replay:
    """A view of the buffer. Every method's cost follows what it returns, not the buffer's size."""

    def __init__(self, buffer: ReplayBuffer, ledger: Ledger, task: Task) -> None:
        ledger.count(buffer)
        self.buffer, self.ledger, self.task, self.policy = buffer, ledger, task, task.policy
        self.oldest = ledger.n_rows - buffer.size()

    def __len__(self) -> int:
        """The steps that teach the dynamics."""
        return int(np.diff(self.ledger.spans(self.oldest)).sum()) * self.buffer.n_envs

    @property
    def capacity(self) -> int:
        return self.buffer.buffer_size * self.buffer.n_envs

    @property
    def most_read(self) -> int:
        return min(self.capacity, MAX_FIT_DATA, MAX_FIT_NUMBERS // self.policy.window.size)

    def first_of_last(self, n_steps: int) -> int:
        """The row at which the newest ``n_steps`` begin."""
        return max(self.ledger.n_rows - n_steps // self.buffer.n_envs, self.oldest)

    def stored(self, rows: np.ndarray, envs: np.ndarray) -> Transitions:
        """With plain observations, and the rewards that were paid."""
        places = rows % self.buffer.buffer_size * self.buffer.n_envs + envs
        steps = RealData(self.buffer, self.policy.layout, self.policy.device).take(places)
        return steps._replace(action=self.policy.actions.encode(steps.action))

    def newest(self, n_steps: int) -> Transitions:
        """The same for the last rows."""
        n_envs = self.buffer.n_envs
        return self.stored(*np.divmod(np.arange(self.first_of_last(n_steps) * n_envs, self.ledger.n_rows * n_envs), n_envs))

    def last_actions(self) -> Tensor | None:
        """The newest vectors, unless an episode has ended with one."""
        is_under_way = self.buffer.size() > 0 and not self.buffer.dones[self.buffer.pos - 1].any()
        return self.newest(self.buffer.n_envs).action if is_under_way else None

    def read(self) -> tuple[Sequences, list[tuple[int, float]]]:
        """The steps in use, and the column and the value of each bad reading among them that is new."""
        buffer, n_envs, device = self.buffer, self.buffer.n_envs, self.policy.device
        n_rows, n_wanted = len(self) // n_envs, max(self.most_read // n_envs, 1)
        places = np.arange(max(n_rows - n_wanted, 0), n_rows)
        if n_rows > n_wanted:
            firsts = np.random.randint(n_rows - n_wanted // 2, size=n_wanted // 2 // BLOCK)
            places = np.union1d(firsts[:, None] + np.arange(BLOCK), places[n_wanted // 2 :])
        rows = np.tile(_rows_at(self.ledger.spans(self.oldest), places), n_envs)
        envs = np.arange(n_envs).repeat(len(places))
        steps = self.stored(rows, envs)

        before, after = bad_readings(steps, *self.task.bounds)
        indices, flagged = rows * n_envs + envs, (before | after).any(1).cpu().numpy()
        is_new = th.as_tensor(flagged & ~np.isin(indices, self.ledger.bad), device=device)[:, None] & after
        reports = list(zip(is_new.nonzero()[:, 1].tolist(), steps.next_obs[is_new].tolist(), strict=True))
        self.ledger.bad = indices[flagged].tolist()
        steps = steps._replace(next_obs=th.where(after, steps.obs, steps.next_obs))
        is_known = has_outcome(buffer, rows % buffer.buffer_size, envs) & ~after.any(1).cpu().numpy()
        # A termination is too rare to lose for its last reading.
        kept = ~before.any(1).cpu().numpy() & (is_known | (steps.terminated > 0).cpu().numpy())
        kept |= not kept.any()

        rows, envs, steps = rows[kept], envs[kept], steps if kept.all() else steps.take(th.as_tensor(kept, device=device))
        goes_on = (buffer.dones[rows[:-1] % buffer.buffer_size, envs[:-1]] == 0) & (np.diff(rows) == 1) & (np.diff(envs) == 0)
        priced = self.ledger.spans(self.oldest, self.task.rules.reward_fn is None)
        is_priced = np.searchsorted(priced.ravel(), rows, side="right") % 2 == 1
        ages, *others = (
            th.as_tensor(x, device=device) for x in (ages_of(np.append(False, goes_on)), rows, is_priced, is_known[kept])
        )
        return Sequences(self.task.priced(self.policy.window.fill(steps, ages)), ages, *others), reports
