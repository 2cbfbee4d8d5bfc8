"""Notices that the plant or its reward has changed, or has changed back, and stands in for the data that is then missing."""

import math
from copy import deepcopy
from typing import Any, NamedTuple

import torch as th
from torch import Tensor, nn

from sb3_ext.hmbsac.model import losses
from sb3_ext.hmbsac.model.world_model import WorldModel
from sb3_ext.hmbsac.part import Part
from sb3_ext.hmbsac.policies import MBSACPolicy
from sb3_ext.hmbsac.replay import Ledger, Replay, Sequences
from sb3_ext.offpolicy.observations import Normalizer
from sb3_ext.offpolicy.transitions import Transitions

# A change is judged on this many steps at least.
MIN_NEW_STEPS = 15
# The least error that counts as large, in deviations of the target. A reward often has sharp edges, which a model rounds
# off, and an agent may come to rest on one.
LEAST_ERROR, LEAST_REWARD_ERROR = 0.1, 0.4
# An earlier regime is back if its model's surprise is no more than this. Without a change, it is about 0.4.
AS_BEFORE = 0.7
MAX_KEPT = 4
# The share of the known states, at each end of an observation's range, that counts as its edge.
EDGE = 0.005
# A state lies in a gap of the data from this novelty on.
GAP = math.log(2)
# A model does without rehearsal once it has as many steps as it was last fitted on, or this many.
ENOUGH_DATA = 2000
# A slope is believed once the new steps spread as widely as this many of the old ones did.
RIDGE = 10.0


def surprise(errors: Tensor, usual_error: Tensor, novelty: Tensor) -> Tensor:
    """(outputs,) the median error of new steps, as a share of the usual limit. Above 1, they speak for a change.

    The limit is wider where the members disagree: the model is known to be wrong there, whatever the plant does.

    :param errors: (n, outputs), scaled. ``novelty`` is (n,).
    """
    return (errors.abs() * (-2 * novelty[:, None]).exp()).median(0).values / usual_error.clamp(min=LEAST_ERROR)


def next_evidence(evidence: float, surprise: float, n_steps: int) -> float:
    """A cumulative sum (Page's CUSUM) of each step's surprise beyond 1, which never falls below 0."""
    return max(evidence + n_steps * (surprise - 1), 0.0)


def _surprise_of(world: WorldModel, new: Transitions, judges_reward: bool, excuses_novelty: bool) -> Tensor:
    predicted, errors = world.assess(new)
    errors[:, -1] *= judges_reward
    # The usual error of a column that seldom changes, such as a contact's, says nothing of its errors while it does.
    errors[:, :-1] *= ~world.is_held
    if excuses_novelty:
        # The members may agree, and all be wrong, at the edge of what they have seen.
        low, high = world.visited.quantile(errors.new_tensor([EDGE, 1 - EDGE]), dim=0)
        errors *= ((new.obs >= low) & (new.obs <= high))[:, : world.window.obs_size].all(1, keepdim=True)
        # A reward in a gap of the data, or among the best that are known, has just been found and has not changed.
        is_known = world.coverage().novelty(world.scale_states(new.obs)) < GAP
        is_usual = world.units().reward(predicted.mean - LEAST_ERROR) <= world.good_reward.clamp(min=world.code.low)
        errors[:, -1] *= is_known & is_usual
    usual = th.cat([world.usual_error[:-1], world.usual_error[-1:].clamp(min=LEAST_REWARD_ERROR)])
    return surprise(errors, usual, excuses_novelty * losses.novelty(predicted.epistemic_std, world.familiar))


def _arrays(module: nn.Module) -> dict[str, Any]:
    return {name: tensor.cpu().numpy().copy() for name, tensor in module.state_dict().items()}


def _restore(module: nn.Module, arrays: dict[str, Any]) -> None:
    module.load_state_dict({name: th.as_tensor(array) for name, array in arrays.items()})


class Change(NamedTuple):
    """:param column: The output whose error has jumped, or None if an earlier regime is back."""

    column: int | None
    n_steps: int


class Regimes(Part):
    """Keeps the networks of the regimes that were left, by which to know each again."""

    def __init__(self) -> None:
        # What speaks for a change so far, the row at which that began, and the networks from before it.
        self.evidence, self.onset = 0.0, 0
        self.before: dict[str, Any] | None = None
        self.kept: list[dict[str, Any]] = []
        # False while the present regime has too little data for its model to be judged.
        self.is_settled = True

    def watch(
        self, world: WorldModel, policy: MBSACPolicy, ledger: Ledger, new: Sequences, threshold: float, judges_reward: bool
    ) -> Change | None:
        """Judge steps that the model has never seen. The ledger and the networks follow any change.

        :param threshold: The evidence that it takes.
        """
        if (n_steps := len(new.rows)) < MIN_NEW_STEPS:
            return None
        own = _surprise_of(world, new.steps, judges_reward, excuses_novelty=True)
        is_in_doubt = not self.is_settled or own.max() > 1
        if is_in_doubt and (earlier := self._recognise(world, new.steps, judges_reward)) is not None:
            self._leave(self.before or self._snapshot(world, policy, ledger))
            _restore(world, earlier["world"])
            _restore(policy, earlier["policy"])
            # Only more than half of these steps are known to be as before.
            ledger.enter(earlier["regime"], int(new.rows.median()))
            self.is_settled = True
            return Change(None, n_steps)
        if not self.is_settled:
            return None
        self.evidence = next_evidence(self.evidence, float(own.max()), n_steps)
        if self.evidence == 0:
            self.before = None
        elif self.before is None:
            self.before, self.onset = self._snapshot(world, policy, ledger), int(new.rows.min())
        if self.before is None or self.evidence <= threshold:
            return None
        self._leave(self.before)
        is_same_plant = bool(own[:-1].max() <= 1)
        ledger.plants.append(ledger.plants[ledger.regime] if is_same_plant else len(ledger.plants))
        ledger.enter(len(ledger.plants) - 1, self.onset)
        self.is_settled = False
        return Change(len(own) - 1 if is_same_plant else int(own[:-1].argmax()), n_steps)

    def _snapshot(self, world: WorldModel, policy: MBSACPolicy, ledger: Ledger) -> dict[str, Any]:
        return {"regime": ledger.regime, "world": _arrays(world), "policy": _arrays(policy)}

    def _leave(self, snapshot: dict[str, Any]) -> None:
        # The model of a passing fault has hardly moved from the one before it, and would pass for that.
        if self.is_settled:
            self.kept = [snapshot, *self.kept][:MAX_KEPT]
        self.evidence, self.before = 0.0, None

    def _recognise(self, world: WorldModel, new: Transitions, judges_reward: bool) -> dict[str, Any] | None:
        for index, kept in enumerate(self.kept):
            _restore(earlier := deepcopy(world), kept["world"])
            if _surprise_of(earlier, new, judges_reward, excuses_novelty=False).max() <= AS_BEFORE:
                return self.kept.pop(index)
        return None


def missing_share(n_steps: int, replay: Replay, world: WorldModel) -> float:
    """The share of its data that a model lacks, if it has so many steps."""
    needed = min(int(world.n_fitted_on), ENOUGH_DATA)
    return 0.0 if n_steps >= min(needed, replay.capacity) else 1 - n_steps / needed


def error_trend(inputs: Tensor, errors: Tensor, elsewhere: Tensor) -> Tensor:
    """The (m, outputs) errors to expect at other (m, inputs), by a ridge regression of (n, outputs) on (n, inputs).

    The largest tenth of the errors is cut down first, so that a rare jump does not tilt it.
    """
    limit = errors.abs().quantile(0.9, dim=0)
    errors, centre = errors.clamp(-limit, limit), inputs.mean(0)
    inputs, penalty = inputs - centre, RIDGE * th.eye(len(centre), device=centre.device)
    return errors.mean(0) + (elsewhere - centre) @ th.linalg.solve(inputs.T @ inputs + penalty, inputs.T @ errors)


def _expected(world: WorldModel, state: Tensor, action: Tensor, changed: Transitions | None) -> tuple[Tensor, Tensor]:
    """The model's next observations and rewards, moved by the trend of its errors on the steps since a change."""
    units, n = world.units(), world.window.obs_size
    outputs = world.predict(state, action).mean
    change, reward = (units.target_mean + units.target_std * outputs)[:, :-1], units.reward(outputs)
    if changed is not None:
        seen = world.predict(changed.obs, changed.action).mean
        errors = (world.targets(changed) - units.target_mean - units.target_std * seen)[:, :-1] * ~world.is_exogenous
        errors = th.cat([errors, (changed.reward - units.reward(seen))[:, None]], dim=1)
        trend = error_trend(units.scale(changed.obs, changed.action), errors, units.scale(state, action))
        change, reward = change + trend[:, :-1], reward + trend[:, -1]
    return state[:, :n] + change, reward


@th.no_grad()
def rehearsal(
    world: WorldModel, policy: MBSACPolicy, normalize: Normalizer, missing: float, changed: Transitions | None
) -> Transitions:
    """Steps from the remembered states, as the model itself predicts them, in place of the share that is ``missing``.

    Fitted on a few new episodes alone, it would forget every other state. These hold it in place wherever new data is
    silent, and give way where that speaks, since each fit starts from the predictions of the last.

    :param changed: The steps since the plant changed, if it has.
    """
    window, n = world.window, max(round(ENOUGH_DATA * missing), 1)
    state = world.visited[th.randint(len(world.visited), (n,))]
    action = policy.decide(policy.normalized(state, normalize))
    next_obs, reward = _expected(world, state, action, changed)
    next_state = window.shift(state, action, next_obs + world.errors[th.randint(len(world.errors), (n,)), :-1])
    chance, pay = world.endings(world.units().scale(next_state, action))
    terminated = (chance > 0.5).float()
    return Transitions(state, action, reward + terminated * pay, next_state, terminated)


@th.no_grad()
def repriced(world: WorldModel, data: Sequences, missing: float) -> Sequences:
    """Gives the steps from before a change of the reward the model's own guess. Enough for the ``missing`` share count."""
    steps, is_outdated = data.steps, ~data.is_priced
    guess = _expected(world, steps.obs, steps.action, steps.take(data.is_priced).take(slice(-ENOUGH_DATA, None)))[1]
    counts = th.rand_like(guess) < ENOUGH_DATA * missing / is_outdated.sum()
    rewards = th.where(is_outdated & (steps.terminated == 0), guess, steps.reward)
    return data._replace(steps=steps._replace(reward=rewards), is_priced=data.is_priced | counts)
