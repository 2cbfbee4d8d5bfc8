"""The maths of FeUdal networks (Vezhnevets et al. 2017).

Sequences are (steps, envs, ...). ``ages`` counts the steps since an episode began. A ``history`` is the (c, envs, d)
entries from before the sequence, oldest first.
"""

import torch as th
from torch import Tensor
from torch.nn import functional as F

# Shorter vectors are rounding errors, and have no direction.
MIN_LENGTH = 1e-4
# The deviation of the goals' part of the worker's advantage, as a share of that of the task's part.
INTRINSIC_SHARE = 0.1


def cosine(first: Tensor, second: Tensor) -> Tensor:
    """Over the last axis. It is 0 where either has no length to speak of."""
    return (F.normalize(first, dim=-1, eps=MIN_LENGTH) * F.normalize(second, dim=-1, eps=MIN_LENGTH)).sum(-1)


def _recent(history: Tensor, sequence: Tensor, ages: Tensor) -> tuple[Tensor, Tensor]:
    """(steps, envs, c, d): each step's last c entries, its own included; and (steps, envs, c): which are of its episode."""
    horizon = len(history)
    windows = th.cat([history[1:], sequence]).unfold(0, horizon, 1).transpose(2, 3)
    return windows, th.arange(horizon - 1, -1, -1, device=ages.device) <= ages[..., None]


def pooled(history: Tensor, sequence: Tensor, ages: Tensor) -> Tensor:
    """The sum of each step's last c entries within its episode."""
    horizon = len(history)
    totals = th.cat([history, sequence]).cumsum(0)
    before = horizon + th.arange(len(sequence), device=ages.device)[:, None] - (ages + 1).clamp(max=horizon)
    return totals[horizon:] - totals.gather(0, before[..., None].expand_as(sequence))


def intrinsic_rewards(
    latent_history: Tensor, latents: Tensor, next_latents: Tensor, goal_history: Tensor, goals: Tensor, ages: Tensor
) -> Tensor:
    """(1/c) Σ cos(s_{t+1} − s_{t+1−i}, g_{t+1−i}) over i = 1..c: equation 8, paid for the action that led to s_{t+1}."""
    earlier_latents, is_valid = _recent(latent_history, latents, ages)
    earlier_goals, _ = _recent(goal_history, goals, ages)
    return (cosine(next_latents[:, :, None] - earlier_latents, earlier_goals) * is_valid).mean(-1)


def intrinsic_weight(task: Tensor, following: Tensor) -> float:
    """The weight that gives the advantages of following the goals their share, whatever the unit of the reward."""
    spread = following.std(correction=0).item()
    return INTRINSIC_SHARE * task.std(correction=0).item() / spread if spread > 0 else 0.0


def transitions(latents: Tensor, next_latents: Tensor, dones: Tensor, horizon: int) -> tuple[Tensor, Tensor]:
    """s_{t+c} − s_t, the direction that the goal g_t is judged by (equation 7), and whether it is known yet.

    Where the episode ends sooner, its final state stands in for s_{t+c}.
    """
    n_steps = len(latents)
    steps = th.arange(n_steps, device=dones.device)[:, None]
    episode_end = th.where(dones, steps, n_steps).flip(0).cummin(0).values.flip(0)
    last = th.minimum(steps + horizon - 1, episode_end)
    reached = next_latents.gather(0, last.clamp(max=n_steps - 1)[..., None].expand_as(latents))
    return (reached - latents).detach(), last < n_steps


def shuffled_cosine(directions: Tensor, goals: Tensor) -> Tensor:
    """The mean cosine if each of the (batch, d) directions were paired with a goal drawn at random: the level of chance."""
    return F.normalize(directions, dim=-1, eps=MIN_LENGTH).mean(0) @ F.normalize(goals, dim=-1, eps=MIN_LENGTH).mean(0)
