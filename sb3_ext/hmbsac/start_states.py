"""Where imagined rollouts begin."""

import torch as th
from torch import Tensor

from sb3_ext.common.arguments import FunctionLike, resolve_function
from sb3_ext.hmbsac.model.losses import prize_rows
from sb3_ext.hmbsac.model.world_model import WorldModel
from sb3_ext.offpolicy.observations import ObservationLayout
from sb3_ext.offpolicy.transitions import RealData

# A loaded model does without its remembered states once it has as many transitions as it was fitted on, or this many.
MIN_REFIT_DATA = 2000
# The most transitions that are searched for prizes at a time.
MAX_SEARCHED = 10_000


def missing_data(real: RealData, world_model: WorldModel) -> float:
    """The share of its data that a loaded model still lacks.

    Trained on the first few new episodes alone, the model and the agent would forget every other state.
    """
    needed = min(int(world_model.n_fitted_on), MIN_REFIT_DATA)
    return 0.0 if len(real) >= min(needed, real.capacity) else 1 - len(real) / needed


def rewarding_rows(rewards: Tensor, n: int) -> Tensor:
    """``n`` random rows, of which two in three are the best of three. The worst rows keep a third of their share."""
    rows = th.randint(len(rewards), (n, 3), device=rewards.device)
    winners = rewards[rows].argmax(1, keepdim=True)
    winners[: n // 3] = 0
    return rows.gather(1, winners)[:, 0]


def visited_states(
    real: RealData, world_model: WorldModel, n: int, favour_prizes: bool = False, favour_rewards: bool = False
) -> Tensor:
    """From the buffer and, for the share that it lacks, from those saved with the model.

    :param favour_prizes: Start more often where a rare large reward was paid.
    :param favour_rewards: With ``favour_prizes``, also start more often wherever the reward was higher.
    """
    n_remembered, remembered = round(missing_data(real, world_model) * n), world_model.visited
    if favour_prizes:
        data = real.latest(len(real)) if len(real) <= MAX_SEARCHED else real.sample(MAX_SEARCHED)
        data, n_seen = data.join(data.take(prize_rows(data.reward))), n - n_remembered
        seen = data.obs[rewarding_rows(data.reward, n_seen)] if favour_rewards else _draw(data.obs, n_seen)
    else:
        seen = real.sample(n - n_remembered).obs
    return th.cat([seen, _draw(remembered, n_remembered)])


def _draw(states: Tensor, n: int) -> Tensor:
    return states[th.randint(len(states), (n,))]


def given_states(start_state_fn: FunctionLike, n: int, layout: ObservationLayout, device: th.device) -> Tensor:
    given = layout.flatten(resolve_function(start_state_fn, "start_state_fn")(n), device)
    if given.shape != (n, layout.size):
        raise ValueError(f"start_state_fn(n) must return n observations, {(n, layout.size)}, got {tuple(given.shape)}")
    return given
