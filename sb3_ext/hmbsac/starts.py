"""Where imagined rollouts begin."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch as th
from torch import Tensor

from sb3_ext.hmbsac.imagine import Trajectory
from sb3_ext.hmbsac.losses import reach_chances
from sb3_ext.hmbsac.model.reward_code import trimmed
from sb3_ext.hmbsac.policies import MBSACPolicy
from sb3_ext.hmbsac.replay import Sequences

N_VISITED = 2048
# What the first state of an episode counts for, beyond any other.
FIRST_STATE = 5.0


class Focus(NamedTuple):
    """:param strength: 0 weighs all states alike."""

    strength: float
    gamma: float


def start_weights(rewards: Tensor, ages: Tensor, focus: Focus) -> Tensor:
    """(n,) weights of real states: higher where the reward was, and early in an episode, where the return is decided.

    Much of the data may show where a poor policy got stuck. An agent that trained mostly there would learn to make the best
    of it, and a rare large reward would hardly be trained on at all.
    """
    usual = trimmed(rewards)
    z_scores = ((rewards - usual.mean()) / usual.std(correction=0)).nan_to_num(0.0)
    # However large one reward is, its state takes no more than a tenth of the starts.
    return 1 + focus.strength * (z_scores.clamp(min=0).square().clamp(max=len(rewards) / 5) + FIRST_STATE * focus.gamma**ages)


def draw_visited(data: Sequences, remembered: Tensor, missing: float, focus: Focus) -> Tensor:
    """A sample of real states. The share of the data that is ``missing`` comes from the ``remembered`` sample."""
    n_kept = round(missing * N_VISITED)
    rows = th.multinomial(start_weights(data.steps.reward, data.ages, focus), N_VISITED, replacement=True)[n_kept:]
    return th.cat([data.steps.obs[rows], draw(remembered, n_kept)])


def resample(states: Tensor, rewards: Tensor, focus: Focus) -> Tensor:
    """As many imagined states again, with more of the well rewarded ones. At a strength of 1 they add a half at most."""
    z_scores = ((rewards - rewards.mean()) / rewards.std(correction=0)).nan_to_num(0.0, 0.0, 0.0)
    return states[th.multinomial(1 + focus.strength * z_scores.clamp(min=0).square(), len(states), replacement=True)]


def draw(states: Tensor, n: int) -> Tensor:
    return states[th.randint(max(len(states), 1), (n,))]


def given_states(start_state_fn: Callable[[int], Any], n: int, policy: MBSACPolicy) -> Tensor:
    given, size = policy.layout.flatten(start_state_fn(n), policy.device), policy.layout.size
    if given.shape != (n, size):
        raise ValueError(f"start_state_fn(n) must return n observations, {(n, size)}, got {tuple(given.shape)}")
    return policy.window.start(given)


def survey(roll_out: Callable[[Tensor], Trajectory], starts: Tensor, batch_size: int) -> tuple[Trajectory, Tensor]:
    """Long rollouts without gradients, in whole batches, and (steps, rows) whether each step comes before a termination."""
    # Shuffled, so that each mode gets every kind of start, and repeated to fill the last batch.
    order = th.randperm(-(-len(starts) // batch_size) * batch_size, device=starts.device) % len(starts)
    batches = [roll_out(starts[rows]).detach() for rows in order.split(batch_size)]
    trajectory = Trajectory(*(th.cat(fields, dim=1) for fields in zip(*batches, strict=True)))
    if not (trajectory.reward.isfinite().all() and trajectory.states.isfinite().all()):
        raise ValueError("An imagined reward or state is NaN or infinite. Check start_state_fn, if given.")
    return trajectory, reach_chances((trajectory.survival >= 0.5).float())[:-1] > 0
