"""The maths of options. An option is an index, and -1 stands for none: the episode is starting."""

import math

import torch as th
from torch import Tensor
from torch.nn import functional as F

from sb3_ext.common.losses import of_index

NO_OPTION = -1


def arrival_value(stop_prob: Tensor, q_values: Tensor, option: Tensor) -> Tensor:
    """The value of reaching a state with ``option`` running (Bacon et al. 2017, equation 3).

    :param stop_prob: (batch,), for that option, at that state.
    :param q_values: (batch, options), at that state.
    """
    return th.lerp(of_index(q_values, option), q_values.amax(1), stop_prob)


def termination_loss(stop_prob: Tensor, q_values: Tensor, option: Tensor, margin: float) -> Tensor:
    """Per sample: stop an option where it is more than ``margin`` worse than choosing afresh (theorem 2).

    The arguments are as in ``arrival_value``.
    """
    return stop_prob * (of_index(q_values, option) - q_values.amax(1) + margin).detach()


def high_log_probs(stop_logits: Tensor, choice_logits: Tensor, previous: Tensor) -> Tensor:
    """(batch, options) log π_H(o | s, o⁻): go on, or stop and choose (Zhang and Whiteson 2019).

    Both logits are (batch, options), and ``previous`` is (batch,).
    """
    log_choice, stop = choice_logits.log_softmax(1), of_index(stop_logits, previous)[:, None]
    after_stop = F.logsigmoid(stop) + log_choice
    is_previous = th.arange(log_choice.shape[1], device=previous.device) == previous[:, None]
    running = th.where(is_previous, th.logaddexp(F.logsigmoid(-stop), after_stop), after_stop)
    return th.where(previous[:, None] == NO_OPTION, log_choice, running)


def is_switch(option: Tensor, previous: Tensor) -> Tensor:
    """An episode's first choice is no switch."""
    return (option != previous) & (previous != NO_OPTION)


def high_value(log_probs: Tensor, q_values: Tensor, previous: Tensor, deliberation_cost: float) -> Tensor:
    """(batch,) Σ π_H · (Q − the cost of switching to that option)."""
    switches = is_switch(th.arange(q_values.shape[1], device=previous.device), previous[:, None])
    return (log_probs.exp() * (q_values - deliberation_cost * switches)).sum(1)


def diversity(log_probs: Tensor, option: Tensor) -> Tensor:
    """Per sample: how much an action tells of the option that took it: 0 if all options act alike, and at most log(options).

    :param log_probs: (batch, options): of the action taken, under each option.
    """
    return of_index(log_probs.log_softmax(1), option) + math.log(log_probs.shape[1])


def is_wanted(diversities: Tensor, target: float | None) -> Tensor | float:
    """1 while the mean of (batch,) diversities falls short of the target, and otherwise 0."""
    return 1.0 if target is None else (diversities.mean() < target).float()


def room_to_differ(n_actions: float, n_options: int) -> float:
    """The largest mean ``diversity`` that so many actions allow, as a share of the largest that the options do."""
    return 1.0 if n_actions >= n_options else math.log(n_actions) / math.log(n_options)


def usage_entropy(log_probs: Tensor) -> Tensor:
    """The entropy of the mean of (batch, options) choices. Each state may favour one option, as long as not all the same."""
    log_shares = log_probs.logsumexp(0) - math.log(len(log_probs))
    return -(log_shares.exp() * log_shares).sum()


def usage_shortfall(option: Tensor, n_options: int) -> Tensor:
    """(options,): an equal share of these steps, less the share that each option ran."""
    return 1 / n_options - th.bincount(option, minlength=n_options) / len(option)


def median_stop(stop_logit: Tensor, hazard: Tensor) -> tuple[Tensor, Tensor]:
    """Termination without chance: stop once the option would more likely than not have stopped by now.

    :param hazard: Minus the log-probability that the option has lasted this long.
    :return: Whether it stops, and the hazard to carry on with.
    """
    hazard = hazard + F.softplus(stop_logit)
    stops = hazard >= math.log(2)
    return stops, hazard * ~stops


def mean_pairwise(divergences: Tensor) -> Tensor:
    """The mean of a (batch, options, options) table over pairs of different options. One option gives 0."""
    n_options = divergences.shape[1]
    return divergences.mean(0).sum() / max(n_options * (n_options - 1), 1)
