"""Holds the model and the user's functions against the real data, and words what is wrong with them."""

from collections.abc import Callable
from typing import Any

from sb3_ext.hmbsac.policies import MBSACPolicy
from sb3_ext.hmbsac.user_functions import ask
from sb3_ext.offpolicy.transitions import Transitions

# The wrong answers of a termination_fn, as a share of the real terminations, that are put down to rounding and noise.
TERMINATION_TOLERANCE = 0.1
# The same for the error of a reward_fn, as a share of the real rewards' deviation.
REWARD_TOLERANCE = 0.25
# A model is of no use if its error is this share of that of predicting no change, over enough transitions to tell.
USELESS_ERROR, ENOUGH_HOLDOUT = 0.9, 20


def model_complaint(error_vs_no_change: float, n_holdout: int) -> str | None:
    if error_vs_no_change < USELESS_ERROR or n_holdout < ENOUGH_HOLDOUT:
        return None
    return (
        f'The model predicts no better than "nothing changes": on {n_holdout} held-out steps its error is '
        f"{error_vs_no_change:.0%} of that. The observation may lack part of the state, or a step may be so short that noise "
        "hides its effect. Try stacking observations, or holding each action for several steps."
    )


def termination_complaint(termination_fn: Callable[..., Any], policy: MBSACPolicy, real: Transitions) -> str | None:
    said, ended = ask(termination_fn, "termination_fn", policy, real.obs, real.action, real.next_obs) > 0, real.terminated > 0
    n_invented, n_missed, n_ended = (int(flags.sum()) for flags in (said & ~ended, ended & ~said, ended))
    if n_invented + n_missed <= TERMINATION_TOLERANCE * n_ended:
        return None
    return (
        f"termination_fn disagrees with the environment. Of {len(ended)} real steps, it ends {n_invented} that went on, and "
        f"misses {n_missed} of the {n_ended} that terminated. Correct it, or pass termination_fn=None to have it learned."
    )


def reward_complaint(reward_fn: Callable[..., Any], policy: MBSACPolicy, real: Transitions) -> str | None:
    said = ask(reward_fn, "reward_fn", policy, real.obs, real.action, real.next_obs)
    error, spread = float((said - real.reward).square().mean().sqrt()), float(real.reward.std(correction=0))
    if error <= REWARD_TOLERANCE * spread + 1e-4 * float(real.reward.abs().mean()):
        return None
    return (
        f"reward_fn disagrees with the environment. Over {len(said)} real steps its error is {error:.3g}, where the rewards' "
        f"deviation is {spread:.3g}. The agent follows reward_fn: correct it, or pass reward_fn=None to have it learned."
    )


def drift_complaint(subject: str, n_steps: int, forgets: bool) -> str:
    remedy = (
        "From now on the model is fitted on the data since then."
        if forgets
        else "The older data is still trained on. To go on without it, save the model and load it."
    )
    return (
        f"The task seems to have changed (drift): the model's error for {subject} has jumped. On most of the last {n_steps} "
        f"steps it was larger than on nine tenths of the held-out data. {remedy}"
    )
