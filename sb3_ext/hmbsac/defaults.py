"""The settings that the user leaves open, as continuous functions of the task's size and of the data so far.

``size`` is dim(s) + dim(a), without any history. No setting depends on the length of the run.
"""

import math
from typing import Any

# With less data than the first, each new step changes much of what is known. With more than the second, little does.
SCARCE, PLENTY = 1000, 3000
# What a step costs, in deviations of the reward, where the members disagree e times as much as on the data.
PESSIMISM = 1.0
NOVELTY_COEF = 2.0
# The mean novelty that the optimistic mode is to meet, and the most that its pay is raised for that.
TARGET_NOVELTY, MOST_NOVELTY_GAIN = 0.2, 5.0


def _clip(value: float, low: int, high: int) -> int:
    return min(max(round(value), low), high)


def _width(factor: float, size: int) -> int:
    return min(16 * math.ceil(factor * math.sqrt(size) / 16), 256)


def _pace(size: int) -> float:
    """A smaller task's updates cost less and are less noisy, so it gets more and larger ones."""
    return min(max((14 / size) ** 2, 1.0), 3.0)


def policy_kwargs(size: int) -> dict[str, Any]:
    return {"net_arch": [_width(32, size)] * 2, "activation_fn": "silu"}


def ensemble_kwargs(size: int, given: dict[str, Any]) -> dict[str, Any]:
    """``given``, completed. Every member is an elite, unless the user says otherwise."""
    n_members = given.get("n_members", 7 if "n_elites" in given else 4)
    return {"n_members": n_members, "n_elites": n_members, "net_arch": [_width(40, size)] * 3} | given


def warm_up(size: int) -> int:
    """Random steps before the first update."""
    return _clip(8 * size**2, 100, 2000)


def steps_between_fits(size: int, n_transitions: int) -> int:
    """The model is refitted when the data has grown by a tenth, and sooner the less a fit costs."""
    return _clip(n_transitions / 10, 25, _clip(size**2, 50, 250))


def train_freq(gradient_steps: int | None) -> int:
    """Updates are cheaper in rounds. But a number of them that the user gives is one for every step, as in SAC."""
    return 5 if gradient_steps is None else 1


def updates_per_step(size: int, n_transitions: int) -> float:
    return min(_pace(size) * max(SCARCE / max(n_transitions, 1), 1.0), 10.0)


def updates_ahead(size: int, n_transitions: int, n_steps: int) -> float:
    """The updates that the next ``n_steps`` will bring."""
    early = range(n_transitions, min(n_transitions + n_steps, SCARCE))
    return sum(updates_per_step(size, n) for n in early) + (n_steps - len(early)) * _pace(size)


def learning_rate(size: int, n_updates: int) -> float:
    return 1e-3 * _pace(size) * max(math.sqrt(5000 / max(n_updates, 5000)), 0.2)


def averaging_rate(n_updates: int) -> float:
    """How far each update moves the average of the actor's weights: it spans a tenth of the updates, and 500 at most."""
    return max(10 / (n_updates + 10), 0.002)


def gradient_horizon(past_actions: int) -> int:
    """It reaches past the dead time, which the window of actions covers."""
    return max(5, past_actions + 2)


def novelty_coef(headroom: float) -> float:
    """What novelty pays, if the best known rewards lie ``headroom`` deviations above those that the agent earns.

    While the reward itself shows a way up, a large bonus only wastes steps.
    """
    return NOVELTY_COEF / (1 + (3 * max(headroom, 0)) ** 4)


def next_novelty_gain(gain: float, novelty: float) -> float:
    """A factor on that pay. It rises while the optimistic mode's rollouts meet less novelty than the target.

    Without it, the search would end as soon as what is left to find pays less than the actions cost.
    """
    shortfall = max(1 - novelty / TARGET_NOVELTY, -1)
    return min(max(gain * math.exp(0.3 * shortfall), 1.0), MOST_NOVELTY_GAIN)


def caution_share(n_transitions: int) -> float:
    """While data is scarce the members disagree on all that is worth trying, and full caution would keep the agent idle."""
    return min(n_transitions / (2 * SCARCE), 1.0) ** 2


def absorbed_share(n_transitions: int) -> float:
    """How much of a change of the scales the networks' first layers make up for, after so much data.

    Early on they have little to lose, and their weights should keep a size that suits the new scales.
    """
    return n_transitions / (n_transitions + PLENTY)


def evidence_for_drift(size: int, n_transitions: int) -> float:
    """What it takes to call a plant changed. The model of a large task, or of little data, is often wrong for a while."""
    return size**3 / 10 * (1 + (PLENTY / max(n_transitions, 1)) ** 2)


def offline_fits(n_transitions: int) -> int:
    """A fit on logs is as long as this many ordinary ones, since no others follow."""
    return _clip(n_transitions / 200, 1, 50)


def cloning_steps(n_transitions: int) -> int:
    return _clip(n_transitions, 1, 1000)
