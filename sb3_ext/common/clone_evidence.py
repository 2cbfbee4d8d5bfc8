"""What the returns of real episodes say of an actor that started as a clone."""

import math
from collections.abc import Sequence

import numpy as np

# The episodes of a trial, and those between two changes of the radius.
N_TRIAL_EPISODES, N_RADIUS_EPISODES = 10, 5
# In deviations of the expert's actions.
LEAST_RADIUS = 0.1


def is_ahead(returns: Sequence[float], others: Sequence[float], margin: float) -> bool:
    """Whether the first mean is at least the second plus ``margin`` standard errors of their difference."""
    error = math.sqrt(sum(np.var(sample, ddof=1) / len(sample) for sample in (returns, others)))
    return bool(np.mean(returns) - np.mean(others) >= margin * error)


def beats(returns: Sequence[float], clones: Sequence[float], chosen: Sequence[float], margin: float) -> bool:
    """It must lead the clone by the margin, and match the chosen actor, which may be a later one."""
    return len(returns) >= N_TRIAL_EPISODES and is_ahead(returns, clones, margin) and is_ahead(returns, chosen, 0)


def next_radius(radius: float, reached: float, returns: Sequence[float], chosen: Sequence[float]) -> float:
    """It doubles unless these returns fall short of the chosen actor's, and then it halves.

    :param reached: How far the actor has gone. Room that it has not used is neither doubled nor kept.
    """
    if is_ahead(returns, chosen, -1):
        return max(radius, 2 * reached)
    return max(reached / 2, LEAST_RADIUS)
