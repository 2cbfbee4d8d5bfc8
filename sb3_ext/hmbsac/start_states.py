"""Where imagined rollouts begin."""

from collections.abc import Callable

import torch as th
from torch import Tensor

from sb3_ext.common.arguments import FunctionLike, resolve_function
from sb3_ext.hmbsac.model.losses import prize_rows
from sb3_ext.hmbsac.model.world_model import WorldModel
from sb3_ext.offpolicy.observations import ObservationLayout
from sb3_ext.offpolicy.transitions import RealData, Transitions

# A loaded model does without its remembered states once it has as many transitions as it was fitted on, or this many.
MIN_REFIT_DATA = 2000
# The most transitions that are searched for prizes at a time.
MAX_SEARCHED = 10_000
# The chance to be drawn as an early state falls by a factor of e over this many steps of an episode.
EARLY_STEPS = 100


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


def episode_ages(data: Transitions) -> Tensor:
    """For consecutive transitions, how many came before each in its episode, as far as they show."""
    rows = th.arange(len(data.obs), device=data.obs.device)
    is_first = (data.obs != data.next_obs.roll(1, 0)).any(1)
    return rows - (rows * is_first).cummax(0).values


def any_states(real: RealData, n: int) -> Tensor:
    return real.sample(n).obs


def _with_prizes(real: RealData) -> Transitions:
    data = real.latest(len(real)) if len(real) <= MAX_SEARCHED else real.sample(MAX_SEARCHED)
    return data.join(data.take(prize_rows(data.reward)))


def prized_states(real: RealData, n: int) -> Tensor:
    """More often those where a rare large reward was paid."""
    return _draw(_with_prizes(real).obs, n)


def untrapped_states(real: RealData, n: int, early_share: float) -> Tensor:
    """For a task in which no fall ends an episode, so that much of the data may show the agent on its back.

    :param early_share: The share that comes from early in an episode, unless the data is one long episode. The others come
        more often from where the reward was higher.
    """
    recent, data = real.consecutive(MAX_SEARCHED), _with_prizes(real)
    ages = episode_ages(recent)
    n_early = round(early_share * n) if (ages == 0).sum() > 1 else 0
    rewarding = data.obs[rewarding_rows(data.reward, n - n_early)]
    if n_early == 0:
        return rewarding
    return th.cat([recent.obs[th.multinomial((-ages / EARLY_STEPS).exp(), n_early, replacement=True)], rewarding])


def visited_states(
    real: RealData, world_model: WorldModel, n: int, draw: Callable[[RealData, int], Tensor] = any_states
) -> Tensor:
    """From the buffer, by ``draw``, and for the share that it lacks, from those saved with the model."""
    n_remembered = round(missing_data(real, world_model) * n)
    return th.cat([draw(real, n - n_remembered), _draw(world_model.visited, n_remembered)])


def _draw(states: Tensor, n: int) -> Tensor:
    return states[th.randint(len(states), (n,))]


def given_states(start_state_fn: FunctionLike, n: int, layout: ObservationLayout, device: th.device) -> Tensor:
    given = layout.flatten(resolve_function(start_state_fn, "start_state_fn")(n), device)
    if given.shape != (n, layout.size):
        raise ValueError(f"start_state_fn(n) must return n observations, {(n, layout.size)}, got {tuple(given.shape)}")
    return given
