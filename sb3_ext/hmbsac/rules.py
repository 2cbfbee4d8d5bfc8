"""The settings that follow from the size of the task and from the data so far, where the user gives none."""

import math
from typing import Any

import torch as th
from torch import Tensor

# Up to this many observations and actions together, narrow networks are enough.
SMALL_TASK = 8
# From this many transitions on, there is one update a step.
PLENTY = 3000
# The steps for which one of HMBSAC's modes acts. A prime, so that the turns do not lock onto the episodes.
TURN = 127
# With a higher target, the optimistic mode runs to extremes, such as top speed, and passes by what lies between known states.
FIRST_NOVELTY_COEF, MAX_NOVELTY_COEF, TARGET_NOVELTY = 3.0, 10.0, 0.15
MIN_NOVELTY_COEF, SEARCH_NOVELTY_COEF = 0.01, 2.0
# What a step costs, in deviations of the reward, where the members disagree e times as much as on the data.
PESSIMISM = 1.0
# The updates between trials of the average actor.
TRIAL_FREQ = 250


def _clip(value: float, low: int, high: int) -> int:
    return min(max(round(value), low), high)


def warm_up(task_size: int) -> int:
    """Random steps before the first update. ``task_size`` is dim(s) + dim(a)."""
    return _clip(8 * task_size**2, 100, 2000)


def steps_between_fits(task_size: int, n_transitions: int) -> int:
    """The model is refitted when the data has grown by a tenth, and sooner on a small task, where a fit costs little."""
    return _clip(n_transitions / 10, 25, 50 if task_size <= SMALL_TASK else 250)


def n_resampled_errors(task_size: int, terminates: bool) -> int:
    """The latest steps whose errors are the imagined noise. A small task is modelled so closely that a Gaussian will do.

    On a larger one, a policy that has met only Gaussian noise is thrown over by the first of the rare large errors. But
    where a fall ends the episode, such noise slows the learning of balance.
    """
    return 0 if task_size <= SMALL_TASK or terminates else min(3000, 200_000 // task_size + 100)


def guards_against_falls(task_size: int, n_transitions: int) -> bool:
    """Whether an agent on a task that terminates turns cautious, and tries its actors in real episodes.

    Caution from the start would teach it to stand still, and trials would take steps while it has little to lose.
    """
    return task_size > SMALL_TASK and n_transitions >= 5 * PLENTY


def expectile(falls_end_nothing: bool, is_guarded: bool) -> float:
    """A larger task's model underrates the risk of a fall, so the critics learn a low expectile of the returns.

    A setback then counts over twice as much as a windfall, and about six times where no fall ends an episode. There the model
    also lets the agent get up too easily, and the discount hides the rest of the cost.
    """
    if falls_end_nothing:
        return 0.15
    return 0.3 if is_guarded else 0.5


def early_share(n_transitions: int, stays_near_data: bool) -> float:
    """Where no fall ends an episode, the share of rollouts that start early in one.

    Random actions may leave the agent on its back for most of the warm-up. If it first learned to move like that, it would
    then turn over on purpose, and never learn a better gait. A policy that stays near its data has a gait already.
    """
    return 0.0 if stays_near_data else min(PLENTY / max(n_transitions, 1), 0.8)


def corrects_for_scales(falls_end_nothing: bool, n_transitions: int) -> bool:
    """Where no fall ends an episode, a few falls can move the scales so far that the policy falls again and again.

    Early on the networks have little to lose, and their weights keep a size that suits the new scales.
    """
    return falls_end_nothing and n_transitions >= 3 * PLENTY


def borrows_termination_gradient(task_size: int) -> bool:
    """A ``termination_fn`` has no gradient, so an actor whose rollouts all end within the horizon would get none at all.

    It borrows that of the classifier on a small task, where a few terminations are enough to show the boundary.
    """
    return task_size <= SMALL_TASK


def train_freq(gradient_steps: int | None) -> int:
    """Updates are cheaper in rounds. But a number of them that the user gives is one for every step, as in SAC."""
    return 5 if gradient_steps is None else 1


def updates_per_step(task_size: int, n_transitions: int) -> int:
    """Many while each step still changes what is known. A small task keeps more, since they cost it little."""
    return _clip(PLENTY / max(n_transitions, 1), 3 if task_size <= SMALL_TASK else 1, 10)


def updates_ahead(task_size: int, n_transitions: int, n_steps: int) -> int:
    """The updates that the next ``n_steps`` will bring."""
    early = range(n_transitions, min(n_transitions + n_steps, PLENTY))
    return sum(updates_per_step(task_size, n) for n in early) + (n_steps - len(early)) * updates_per_step(task_size, PLENTY)


def learning_rate(task_size: int, n_updates: int) -> float:
    """It falls with the updates made, not with the length of the run, so that a run can be stopped or extended anywhere."""
    return (3e-3 if task_size <= SMALL_TASK else 1e-3) * max(math.sqrt(5000 / max(n_updates, 5000)), 0.2)


def averaging_rate(n_updates: int) -> float:
    """How far each update moves the average of the actor's weights: it spans a tenth of the updates, and 500 at most."""
    return max(10 / (n_updates + 10), 0.002)


def holds_trials(task_size: int, n_updates: int) -> bool:
    """Whether the average actor must prove itself in the model. Only a small task's model is true over a long trial."""
    return task_size <= SMALL_TASK and n_updates >= 4 * TRIAL_FREQ


def next_record(record: float, n_at_record: int, reward: float, deviation: float, n_transitions: int) -> tuple[float, int]:
    """The record and its date stay during a slump, in which the mean ``reward`` of the latest steps is well below it.

    It lapses once the data has grown by half, since the task itself may have become harder.
    """
    if n_transitions > 1.5 * n_at_record:
        return reward, n_transitions
    return (record, n_at_record) if reward < record - deviation / 4 else (max(reward, record), n_transitions)


def optimistic_rows(batch_size: int) -> int:
    """A quarter of each batch trains the optimistic mode."""
    return min(max(batch_size // 4, 1), batch_size - 1)


def is_optimistic_turn(step: int) -> bool:
    return step // TURN % 2 == 1


def novelty_ceiling(headroom: float) -> float:
    """The most that novelty may pay, if the best known rewards lie ``headroom`` deviations above those that the agent earns.

    While the reward itself shows a way up, a large bonus only wastes steps, as by turning a robot onto its back.
    """
    return MAX_NOVELTY_COEF / (1 + (6 * max(headroom, 0)) ** 2)


def novelty_floor(task_size: int, ceiling: float) -> float:
    """The least that novelty pays. A small task can be searched whole, so the search goes on until the reward shows a way up.

    An idle policy's rollouts drift into some novelty too, and would pass for a search that needs no more pay.
    """
    return max(min(ceiling, SEARCH_NOVELTY_COEF), MIN_NOVELTY_COEF) if task_size <= SMALL_TASK else MIN_NOVELTY_COEF


def next_novelty_coef(coef: float, novelty: float, ceiling: float, floor: float = MIN_NOVELTY_COEF) -> float:
    """It rises while the optimistic mode's rollouts meet less novelty than the target, and falls while they meet more."""
    shortfall = 1 - novelty / TARGET_NOVELTY
    return max(min(coef * math.exp(0.3 * min(max(shortfall, -1), 1)), ceiling), floor)


def trial_length(gamma: float) -> int:
    """The imagined steps over which the two modes are compared: the discount's horizon, and 100 at most."""
    return round(1 / max(1 - gamma, 0.01))


def is_clear_gain(gains: Tensor, value_spread: Tensor, must_be_common: bool = False) -> bool:
    """Whether the mean of (n,) differences of returns exceeds a third of their deviation, and the usual spread of values.

    A smaller gain may be paid for after the trial's end, as by a robot that lunges and falls.

    :param must_be_common: Also ask that half of the differences reach a tenth of their mean.
    """
    if must_be_common and gains.median() < gains.mean() / 10:
        return False
    return bool(gains.mean() > th.maximum(gains.std(correction=0) / 3, value_spread))


def policy_kwargs(task_size: int) -> dict[str, Any]:
    return {"net_arch": [64, 64] if task_size <= SMALL_TASK else [128, 128], "activation_fn": "silu"}


def ensemble_kwargs(task_size: int, given: dict[str, Any]) -> dict[str, Any]:
    """``given``, completed. Every member is an elite, unless the user says otherwise."""
    n_members = given.get("n_members", 7 if "n_elites" in given else 4)
    net_arch = [64, 64, 64] if task_size <= SMALL_TASK else [192, 192, 192]
    return {
        "n_members": n_members,
        "n_elites": n_members,
        "net_arch": net_arch,
        "prior_scale": 0.0,
        "layer_norm": True,
        "robust": True,
    } | given


def evidence_for_drift(task_size: int) -> float:
    """What it takes to call a task changed. A larger task's model is often wrong for a while, as through one fall."""
    return 0.0 if task_size <= SMALL_TASK else 250.0


def n_rehearsed(missing: float) -> int:
    """The remembered steps in a fit that lacks the share ``missing`` of its data.

    They take the place of what is missing. With fewer, the members fit the noise in the first few new steps.
    """
    return max(round(2000 * missing), 1)


def offline_fits(n_transitions: int) -> int:
    """A fit on logs is as long as this many ordinary ones, since no others follow."""
    return _clip(n_transitions / 400, 1, 50)


def cloning_steps(n_transitions: int) -> int:
    return _clip(n_transitions, 1, 1000)
