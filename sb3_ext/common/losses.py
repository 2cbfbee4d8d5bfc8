"""Maths that several families share."""

import torch as th
from torch import Tensor


def of_index(table: Tensor, index: Tensor) -> Tensor:
    """Each row's own entry of a (batch, choices, ...) table."""
    return table[th.arange(index.shape[0], device=index.device), index]


def at_greedy_action(table: Tensor, q_values: Tensor) -> Tensor:
    """Double Q-learning (van Hasselt et al. 2016): (batch, actions) ``q_values`` choose, and ``table`` gives the value."""
    return of_index(table, q_values.argmax(1))


def dueling(outputs: Tensor) -> Tensor:
    """(batch, actions, ...) values, from a row for the state and then one for each action (Wang et al. 2016, equation 9)."""
    value, advantage = outputs[:, :1], outputs[:, 1:]
    return value + advantage - advantage.mean(1, keepdim=True)


def advantages(
    rewards: Tensor, values: Tensor, next_values: Tensor, dones: Tensor, gamma: float | Tensor, gae_lambda: float | Tensor
) -> Tensor:
    """Generalised advantage estimates (Schulman et al. 2016). Tensors are (steps, envs, ...), or broadcast to it.

    :param next_values: Of the state that each step led to: 0 after a termination, and not after a time-out.
    :param dones: The episode ended with this step, in either way.
    """
    estimates = rewards + gamma * next_values - values
    carried = gamma * gae_lambda * ~dones
    for step in reversed(range(len(estimates) - 1)):
        estimates[step] += carried[step] * estimates[step + 1]
    return estimates


def standardized(advantage: Tensor) -> Tensor:
    """A single number stays as it is."""
    return (advantage - advantage.mean()) / (advantage.std() + 1e-8) if advantage.numel() > 1 else advantage


def settled_scale(deviation: float, threshold: float) -> float:
    """1 for advantages whose deviation reaches the threshold, and in proportion below it."""
    return 1.0 if deviation >= threshold else deviation / threshold


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
    """PPO's loss for each sample (Schulman et al. 2017, equation 7)."""
    ratio = log_ratio.exp()
    return -th.minimum(advantage * ratio, advantage * ratio.clamp(1 - clip_range, 1 + clip_range))


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """KL(old ‖ new), from samples of the old policy."""
    return (log_ratio.exp() - 1 - log_ratio).mean()
