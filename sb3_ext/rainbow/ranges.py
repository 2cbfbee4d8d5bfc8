"""The range that the atoms must cover, judged by the rewards in the replay buffer."""

from typing import NamedTuple

import numpy as np
import scipy  # Its parts load on first use, which spares every command of the Zoo a second.

from sb3_ext.common.reward_unit import fading

# Room for returns that no episode has had yet, as shares of the range of those seen. The best policy's lie above.
ROOM_BELOW, ROOM_ABOVE = 0.05, 0.2
# The last steps before a time-out, whose usual reward is taken to go on.
N_LAST_STEPS = 5


class Range(NamedTuple):
    low: float
    high: float


def discounted_returns(rewards: np.ndarray, ends: np.ndarray, tails: np.ndarray, gamma: float) -> np.ndarray:
    """All are (steps, environments), in order of time.

    :param ends: Where the sums stop. The last row must be set.
    :param tails: At each end, the value of what follows it.
    """
    steps = np.arange(len(rewards))[:, None]
    end = np.minimum.accumulate(np.where(ends, steps, len(rewards))[::-1])[::-1]
    # Sums that run on through the ends, from which what lies beyond is then taken out.
    through = scipy.signal.lfilter([1], [1, -gamma], rewards[::-1], axis=0)[::-1]
    beyond = np.concatenate([through[1:], np.zeros_like(through[:1])])
    return through + gamma ** (end - steps + 1) * np.take_along_axis(tails - beyond, end, 0)


def possible_range(rewards: np.ndarray, terminated: np.ndarray, horizon: float) -> Range:
    """With 0. Any return is a weighted mean of a last step's reward and of other rewards that go on for ever."""
    extremes = np.where(terminated, rewards, horizon * rewards)
    return Range(min(extremes.min(), 0), max(extremes.max(), 0))


def seen_range(rewards: np.ndarray, terminated: np.ndarray, timed_out: np.ndarray, gamma: float, horizon: float) -> Range:
    """With 0. An episode that was cut goes on at the mean reward or, after a time-out, perhaps at its last steps'."""
    ends = terminated | timed_out
    ends[-1] = True
    usual = np.where(terminated, 0, horizon * rewards[~terminated].sum() / max((~terminated).sum(), 1))
    last = scipy.ndimage.median_filter(rewards, (N_LAST_STEPS, 1), origin=(N_LAST_STEPS // 2, 0))
    hopeful = np.where(timed_out, np.maximum(horizon * last, usual), usual)
    lowest, highest = (discounted_returns(rewards, ends, tails, gamma) for tails in (usual, hopeful))
    return Range(min(lowest.min(), 0), max(highest.max(), 0))


def covering_range(
    present: Range | None, rewards: np.ndarray, terminated: np.ndarray, timed_out: np.ndarray, gamma: float
) -> Range | None:
    """The range to move to, or None if there is no need. It never narrows, and widens by twice the room, so seldom.

    The arrays are (steps, environments), in order of time.
    """
    horizon = 1 / fading(gamma)
    seen, possible = seen_range(rewards, terminated, timed_out, gamma, horizon), possible_range(rewards, terminated, horizon)
    span = seen.high - seen.low
    if span == 0:
        return None

    def with_room(times: int) -> Range:
        low, high = (
            max(seen.low - times * ROOM_BELOW * span, possible.low),
            min(seen.high + times * ROOM_ABOVE * span, possible.high),
        )
        return Range(float(min(low, seen.low)), float(max(high, seen.high)))

    if present is None:
        return with_room(2)
    # The atoms are rounded to float32.
    needed, wide, slack = with_room(1), with_room(2), 1e-4 * span
    if present.low - slack <= needed.low and needed.high <= present.high + slack:
        return None
    return Range(min(present.low, wide.low), max(present.high, wide.high))
