"""Notices that the task has changed, and stands in for old data that is missing or no longer true."""

from typing import NamedTuple

import torch as th
from torch import Tensor

from sb3_ext.hmbsac.model import losses
from sb3_ext.hmbsac.model.world_model import WorldModel
from sb3_ext.hmbsac.policies import MBSACPolicy
from sb3_ext.offpolicy.observations import Normalizer
from sb3_ext.offpolicy.transitions import Transitions

# A change is judged on this many familiar steps at least, by a model that was fitted on at least this many.
MIN_NEW_STEPS, MIN_OLD_STEPS = 15, 300
# Early in a first run, the model is often wrong where its members agree, with no change of the task.
MIN_STEPS_FROM_SCRATCH = 5000
# The share of held-out errors that lie below the usual limit, and the least limit, in deviations of the target.
USUAL_QUANTILE, LEAST_ERROR = 0.9, 0.1
# A slope is believed once the new steps spread as widely as this many of the old ones did.
RIDGE = 10.0


class Usual(NamedTuple):
    """How a fitted model does on real data, for each output in scaled units: its large errors, and its disagreement."""

    error: Tensor
    deviation: Tensor


@th.no_grad()
def usual_performance(world: WorldModel, holdout: Transitions) -> Usual:
    errors = (world.errors(holdout) / world.target_scaler.std).abs().quantile(USUAL_QUANTILE, dim=0)
    return Usual(errors.clamp(min=LEAST_ERROR), losses.familiar_deviations(world.epistemic_deviations(holdout)))


def surprise(errors: Tensor, deviations: Tensor, usual: Usual) -> Tensor:
    """(outputs,) the median error of new steps, as a share of the usual limit. Above 1, they speak for a change.

    Steps on which the members disagree are left out: the model is known to be wrong there, whatever the task does.

    :param errors: (n, outputs), scaled, like ``deviations``.
    """
    familiar = losses.disagreement(deviations / usual.deviation) <= 1.5
    if familiar.sum() < max(MIN_NEW_STEPS, len(errors) / 2):
        return th.zeros_like(usual.error)
    return errors[familiar].abs().median(0).values / usual.error


def next_evidence(evidence: float, surprise: float, n_steps: int) -> float:
    """A cumulative sum (Page's CUSUM) of each step's surprise beyond 1, which never falls below 0."""
    return max(evidence + n_steps * (surprise - 1), 0.0)


def error_trend(inputs: Tensor, errors: Tensor, elsewhere: Tensor) -> Tensor:
    """The (m, outputs) errors to expect at other (m, inputs), by a ridge regression of (n, outputs) on (n, inputs).

    The largest tenth of the errors is cut down first, so that a rare jump does not tilt it.
    """
    limit = errors.abs().quantile(USUAL_QUANTILE, dim=0)
    errors, centre = errors.clamp(-limit, limit), inputs.mean(0)
    inputs, penalty = inputs - centre, RIDGE * th.eye(len(centre), device=centre.device)
    return errors.mean(0) + (elsewhere - centre) @ th.linalg.solve(inputs.T @ inputs + penalty, inputs.T @ errors)


@th.no_grad()
def rehearsal(
    world: WorldModel, policy: MBSACPolicy, normalize: Normalizer, n: int, changed: Transitions | None = None
) -> Transitions:
    """``n`` steps from the remembered states, as the model itself predicts them.

    Fitted on a few new episodes alone, it would forget every other state. These hold it in place wherever new data is
    silent, and give way where that speaks, since each fit starts from the predictions of the last.

    :param changed: The steps since the task changed. The trend of the model's errors on them is carried to these states.
    """
    obs = world.visited[th.randint(len(world.visited), (n,))]
    action = policy.sample(normalize.obs(obs))[:, : policy.action_dim]
    prediction = world.predict(obs, action)
    next_obs = obs + (prediction.mean + prediction.aleatoric_std * th.randn_like(prediction.mean))[:, :-1]
    units = world.units()
    if changed is not None:
        seen = units.scale(changed.obs, changed.action)
        next_obs += error_trend(seen, world.errors(changed)[:, :-1], units.scale(obs, action))
    terminated = world.terminates(action, next_obs).float()
    reward = units.reward(prediction.mean[:, -1]) + terminated * units.ending_reward(next_obs)
    return Transitions(obs, action, reward, next_obs, terminated)


@th.no_grad()
def remembered_extremes(world: WorldModel, like: Transitions) -> Transitions:
    """Steps that stand for the known terminations and the range of the rewards, which new data may not show again."""
    code = world.units().reward_code
    if code is None:
        return like.take(th.arange(0, device=like.obs.device))
    # Ordinary actions, or the classifier would tell the endings by theirs.
    endings, action = code.endings, like.action[th.randint(len(like.action), (len(code.endings),))]
    rewards = th.where(code.ending_rewards < 0, code.low, code.high) + code.ending_rewards
    # If there was none, other states fill their place.
    n_endings = len(endings) if world.termination.has_seen_any() or code.ending_rewards.any() else 0
    ended = Transitions(endings, action, rewards, endings, th.ones_like(rewards)).take(
        th.arange(n_endings, device=action.device)
    )
    ranged = like.take(th.zeros(2, dtype=th.long, device=action.device))._replace(reward=th.stack([code.low, code.high]))
    return ended.join(ranged._replace(terminated=rewards.new_zeros(2)))
