"""The agent's settings that the user leaves open. None depends on the length of the run."""

import math

# With less data than this, each new step changes much of what is known, and is worth more than one update.
SCARCE, MOST_UPDATES = 1500, 10
# What a step costs, in deviations of the reward, where the members disagree e times as much as on the data.
PESSIMISM = 1.0
# The entropy coefficient may have to cross orders of magnitude within a short run.
ENT_COEF_SPEEDUP = 5.0
# The most updates of cloning, and those that the critics then get before the actor is first changed.
CLONING_STEPS, CRITICS_HEAD_START = 1000, 300


def train_freq(gradient_steps: int | None) -> int:
    """Updates are cheaper in rounds. But a number of them that the user gives is one for every step, as in SAC."""
    return 5 if gradient_steps is None else 1


def updates_per_step(n_steps: int) -> float:
    return min(max(SCARCE / max(n_steps, 1), 1), MOST_UPDATES)


def updates_ahead(n_steps: int, n_more: int) -> float:
    """The updates that the next ``n_more`` steps will bring."""
    early = range(n_steps, min(n_steps + n_more, SCARCE))
    return sum(map(updates_per_step, early)) + n_more - len(early)


def learning_rate(width: int, n_updates: int) -> float:
    """A step of Adam moves a layer's outputs in proportion to its width."""
    return 0.15 / width * max(math.sqrt(5000 / max(n_updates, 5000)), 0.2)


def model_pace(n_updates: float, n_needed: int) -> float:
    """The share of its learning rate at which the model learns from so many updates between two fits.

    With fewer than it needs, the fits do the work, at a falling rate, and a high rate between them would shake it again.
    """
    return min(n_updates / max(n_needed, 1), 1) ** 2


def paces(n_updates: int) -> list[float]:
    """The average of the actor's weights spans a tenth of the updates and the range of values a third, each 500 at most."""
    return [max(parts / (n_updates + parts), 0.002) for parts in (10, 3)]


def gradient_horizon(past_actions: int) -> int:
    """It reaches past the dead time, which the window of actions covers."""
    return max(5, past_actions + 2)
