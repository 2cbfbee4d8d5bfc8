"""Reads the replay buffer as sequences of states, which never cross the end of an episode, a gap or a bad reading."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from torch import Tensor

from sb3_ext.common.outliers import usual_limits
from sb3_ext.hmbsac.part import Part
from sb3_ext.hmbsac.policies import MBSACPolicy
from sb3_ext.hmbsac.user_functions import UserFunction
from sb3_ext.offpolicy.transitions import RealData, Transitions

# A fit reads at most this many steps, so that its cost stops growing with the buffer. The older ones come in blocks.
MAX_FIT_DATA, BLOCK = 100_000, 250
# Held-out stretches grow with the data, up to this many steps.
HELD_OUT_STRETCH = 32
BATCHES_AT_ONCE = 16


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
    """

    steps: Transitions
    ages: Tensor
    rows: Tensor
    is_priced: Tensor

    def take(self, mask: Tensor) -> "Sequences":
        return Sequences(self.steps.take(mask), self.ages[mask], self.rows[mask], self.is_priced[mask])

    def newest(self, n: int) -> "Sequences":
        """About ``n`` steps."""
        return self if len(self.rows) <= n else self.take(self.rows >= self.rows.topk(n).values[-1])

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
    """A view of the buffer. Every method's cost follows what it returns, not the buffer's size.

    :param reward_fn: If given, it replaces the stored rewards.
    """

    def __init__(self, buffer: ReplayBuffer, ledger: Ledger, policy: MBSACPolicy, reward_fn: UserFunction | None) -> None:
        ledger.count(buffer)
        self.buffer, self.ledger, self.policy, self.reward_fn = buffer, ledger, policy, reward_fn
        self.oldest = ledger.n_rows - buffer.size()

    def __len__(self) -> int:
        """The steps that teach the dynamics."""
        return int(np.diff(self.ledger.spans(self.oldest)).sum()) * self.buffer.n_envs

    @property
    def capacity(self) -> int:
        return self.buffer.buffer_size * self.buffer.n_envs

    @property
    def first_new_row(self) -> int:
        """The first that no fit has seen."""
        return max(self.ledger.n_rows - self.ledger.n_new // self.buffer.n_envs, self.oldest)

    def stored(self, rows: np.ndarray, envs: np.ndarray) -> Transitions:
        """With plain observations, and the rewards that were paid."""
        places = rows % self.buffer.buffer_size * self.buffer.n_envs + envs
        steps = RealData(self.buffer, self.policy.layout, self.policy.device).take(places)
        return steps._replace(action=self.policy.actions.encode(steps.action))

    def newest(self, n_rows: int) -> Transitions:
        """The same for the last rows."""
        indices = np.arange(
            max(self.ledger.n_rows - n_rows, self.oldest) * self.buffer.n_envs, self.ledger.n_rows * self.buffer.n_envs
        )
        return self.stored(*np.divmod(indices, self.buffer.n_envs))

    def _follows(self, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        goes_on = self.buffer.dones[rows[:-1] % self.buffer.buffer_size, envs[:-1]] == 0
        return np.append(False, goes_on & (np.diff(rows) == 1) & (np.diff(envs) == 0))

    def _filled(self, steps: Transitions, ages: np.ndarray) -> Transitions:
        return self.policy.window.fill(steps, th.as_tensor(ages, device=self.policy.device))

    def priced(self, steps: Transitions) -> Transitions:
        if self.reward_fn is None:
            return steps
        rewards = self.reward_fn(steps.obs, steps.action, steps.next_obs).detach()
        if not rewards.isfinite().all():
            raise ValueError("reward_fn gave NaN or infinity for a real step.")
        return steps._replace(reward=rewards)

    def _with_past(self, rows: np.ndarray, envs: np.ndarray) -> Transitions:
        n = self.policy.window.length + 1
        rows, envs = np.maximum(rows[:, None] + np.arange(1 - n, 1), self.oldest).ravel(), envs.repeat(n)
        follows = self._follows(rows, envs) & (np.arange(len(rows)) % n > 0)
        return Transitions(*(field[n - 1 :: n] for field in self._filled(self.stored(rows, envs), ages_of(follows))))

    def states(self, obs: Tensor) -> Tensor:
        """The states that the environments are in, if they now show these flat observations."""
        window, last = self.policy.window, self.ledger.n_rows - 1
        if window.length == 0 or last < self.oldest:
            return window.start(obs)
        before = self._with_past(np.full(len(obs), last), np.arange(len(obs)))
        goes_on = th.as_tensor(self.buffer.dones[self.buffer.pos - 1] == 0, device=obs.device)
        return th.where(goes_on[:, None], window.shift(before.obs, before.action, obs), window.start(obs))

    def sample(self, n: int) -> Transitions:
        """Steps whose rewards hold today."""
        spans, n_envs = self.ledger.spans(self.oldest, self.reward_fn is None), self.buffer.n_envs
        places, envs = np.divmod(np.random.randint(np.diff(spans).sum() * n_envs, size=n), n_envs)
        rows = _rows_at(spans, places)
        if len(good := np.flatnonzero(~np.isin(rows * n_envs + envs, self.ledger.bad))) > 0:
            rows, envs = np.resize(rows[good], n), np.resize(envs[good], n)
        return self.priced(self._with_past(rows, envs))

    def batches(self, n_batches: int, size: int) -> Iterator[Transitions]:
        """That many samples. They are drawn several at a time, since most of a draw's cost is fixed."""
        for first in range(0, n_batches, BATCHES_AT_ONCE):
            fields = self.sample(size * min(BATCHES_AT_ONCE, n_batches - first))
            yield from map(Transitions._make, zip(*(field.split(size) for field in fields), strict=True))

    def read(self) -> tuple[Sequences, list[tuple[int, float]]]:
        """The steps in use, and the column and the value of each bad reading among them that is new."""
        n_envs, device = self.buffer.n_envs, self.policy.device
        n_rows, n_wanted = len(self) // n_envs, MAX_FIT_DATA // n_envs
        places = np.arange(max(n_rows - n_wanted, 0), n_rows)
        if n_rows > n_wanted:
            firsts = np.random.randint(n_rows - n_wanted // 2, size=n_wanted // 2 // BLOCK)
            places = np.union1d(firsts[:, None] + np.arange(BLOCK), places[n_wanted // 2 :])
        rows = np.tile(_rows_at(self.ledger.spans(self.oldest), places), n_envs)
        envs = np.arange(n_envs).repeat(len(places))
        steps = self.stored(rows, envs)

        low, high = (th.as_tensor(limit, device=device) for limit in usual_limits(steps.next_obs.cpu().numpy()))
        before, after = ((obs < low) | (obs > high) for obs in (steps.obs, steps.next_obs))
        indices, flagged = rows * n_envs + envs, (before | after).any(1).cpu().numpy()
        is_new = th.as_tensor(flagged & ~np.isin(indices, self.ledger.bad), device=device)[:, None] & after
        reports = list(zip(is_new.nonzero()[:, 1].tolist(), steps.next_obs[is_new].tolist(), strict=True))
        self.ledger.bad = indices[flagged].tolist()
        # A termination is too rare to lose for its last reading.
        steps = steps._replace(next_obs=th.where(after, steps.obs, steps.next_obs))
        kept = ~(before.any(1) | (after.any(1) & (steps.terminated == 0))).cpu().numpy()
        kept |= not kept.any()

        rows, envs, steps = rows[kept], envs[kept], steps.take(th.as_tensor(kept, device=device))
        ages, priced = ages_of(self._follows(rows, envs)), self.ledger.spans(self.oldest, self.reward_fn is None)
        is_priced = np.searchsorted(priced.ravel(), rows, side="right") % 2 == 1
        others = (th.as_tensor(array, device=device) for array in (ages, rows, is_priced))
        return Sequences(self.priced(self._filled(steps, ages)), *others), reports
