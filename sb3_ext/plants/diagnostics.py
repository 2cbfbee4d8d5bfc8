"""Holds the model and the user's functions against the real data, and words what is wrong with them."""

import warnings

from sb3_ext.common.outliers import find_spikes
from sb3_ext.offpolicy.observations import ObservationLayout
from sb3_ext.offpolicy.transitions import Transitions
from sb3_ext.plants.drift import Change
from sb3_ext.plants.task import Task

# The wrong answers of a termination_fn, as a share of the real terminations, that are put down to rounding and noise.
TERMINATION_TOLERANCE = 0.1
# The same for the error of a reward_fn, as a share of the real rewards' deviation.
REWARD_TOLERANCE = 0.25
# A model is of no use if its error is this share of that of predicting no change, over enough transitions to tell.
USELESS_ERROR, ENOUGH_HOLDOUT = 0.9, 20
# The codes that loggers write for "no data" are at least this large.
SUSPECT_REWARD = 999


def overview(task: Task, model_type: str, is_shielded: bool, start: str) -> str:
    """What a run has chosen."""
    window, (reward, ending) = task.world.window, (f"from {rule.name}" if rule else "learned" for rule in task.rules)
    kind = "a Gaussian process" if model_type == "gp" else f"a {model_type} ensemble of {task.world.dynamics.n_members}"
    return (
        f"The model is {kind}, for {window.obs_size} observations with a history of {window.length} steps.\n"
        f"The reward is {reward}, and endings are {ending}.{' A shield guards the limits.' * is_shielded}\n"
        f"Learning begins {start}."
    )


def model_complaint(error_vs_no_change: float, n_holdout: int) -> str | None:
    if error_vs_no_change < USELESS_ERROR or n_holdout < ENOUGH_HOLDOUT:
        return None
    return (
        f'The model predicts no better than "nothing changes": on {n_holdout} held-out steps its error is '
        f"{error_vs_no_change:.0%} of that. The actions may have little effect on what is observed, or a step may be so "
        "short that noise hides its effect. Try a longer history, or holding each action for several steps."
    )


def termination_complaint(task: Task, real: Transitions) -> str | None:
    if task.rules.termination_fn is None:
        return None
    said, ended = task.ask(task.rules.termination_fn, real) > 0, real.terminated > 0
    n_invented, n_missed, n_ended = (int(flags.sum()) for flags in (said & ~ended, ended & ~said, ended))
    if n_invented + n_missed <= TERMINATION_TOLERANCE * n_ended:
        return None
    return (
        f"termination_fn disagrees with the environment. Of {len(ended)} real steps, it ends {n_invented} that went on, and "
        f"misses {n_missed} of the {n_ended} that terminated. Correct it, or pass termination_fn=None to have it learned."
    )


def reward_complaint(task: Task, real: Transitions) -> str | None:
    if task.rules.reward_fn is None or len(real.obs) < 2:
        return None
    said = task.ask(task.rules.reward_fn, real)
    error, spread = float((said - real.reward).square().mean().sqrt()), float(real.reward.std(correction=0))
    if error <= REWARD_TOLERANCE * spread + 1e-4 * float(real.reward.abs().mean()):
        return None
    return (
        f"reward_fn disagrees with the environment. Over {len(said)} real steps its error is {error:.3g}, where the rewards' "
        f"deviation is {spread:.3g}. The agent follows reward_fn: correct it, or pass reward_fn=None to have it learned."
    )


def limit_complaint(task: Task, real: Transitions) -> str | None:
    if task.limits is None or (shares := (task.limits.of(real) > 0).float().mean(0)).max() <= 0.5:
        return None
    name = task.limits.names(len(shares))[shares.argmax()]
    return f"{shares.max():.0%} of the {len(real.obs)} real steps break the limit '{name}'. Check its column, its unit and its sign."


def reward_spike_complaint(real: Transitions) -> str | None:
    rewards = real.reward[real.terminated == 0].cpu().numpy()
    if len(spikes := rewards[find_spikes(rewards[:, None])[:, 0] & (abs(rewards) >= SUSPECT_REWARD)]) == 0:
        return None
    return f"A reward of {spikes[0]:g} lies far from all the rest. It sets no scale, but it is learned, since it may be real."


def report_readings(readings: list[tuple[int, float]], layout: ObservationLayout) -> None:
    """:param readings: The column and the value of each."""
    if readings:
        others = f", as do {len(readings) - 1} more" if len(readings) > 1 else ""
        warnings.warn(
            f"A reading of {readings[0][1]:g} for {layout.name(readings[0][0])} lies far from all the rest{others}. The steps "
            "around it are not learned from, unless the move lasts.",
            stacklevel=2,
        )


def report_change(change: Change, layout: ObservationLayout) -> None:
    if change.column is None:
        message = "The task is as it was before its change (drift). The steps from then count again, and those between do not."
    else:
        subject, outdated = (
            ("the reward", "rewards") if change.column == layout.size else (layout.name(change.column), "steps")
        )
        message = (
            f"The task seems to have changed (drift): the model's error for {subject} has jumped. On most of the last "
            f"{change.n_steps} steps it was larger than on nine tenths of the held-out data. The earlier {outdated} are set "
            "aside until the task is as it was."
        )
    warnings.warn(message, stacklevel=2)


def complain(known: list[str], **complaints: str | None) -> list[str]:
    """Warn of each subject that is not yet ``known``, and return those."""
    new = {subject: text for subject, text in complaints.items() if text is not None and subject not in known}
    for text in new.values():
        warnings.warn(text, stacklevel=2)
    return list(new)
