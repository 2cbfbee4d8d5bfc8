"""Notices that the plant or its reward has changed, or has changed back, and stands in for the data that is then missing."""

import math
from copy import deepcopy
from typing import Any, NamedTuple

import torch as th
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from sb3_ext.offpolicy.compiler import eagerly
from sb3_ext.offpolicy.transitions import Transitions
from sb3_ext.plants.part import Part
from sb3_ext.plants.replay import Replay, Sequences
from sb3_ext.plants.task import Task
from sb3_ext.world import losses
from sb3_ext.world.coverage import Coverage
from sb3_ext.world.imagine import Rules, judge
from sb3_ext.world.model import WorldModel

# A change is judged on this many steps at least.
MIN_NEW_STEPS = 15
# The least error that counts as large, in deviations of the target. A reward often has sharp edges, which a model rounds
# off, and an agent may come to rest on one.
LEAST_ERROR, LEAST_REWARD_ERROR = 0.1, 0.4
# How much larger the normal errors are that a hundredth exceed than those that a tenth do.
NORMAL_TAIL = 2.576 / 1.645
# An earlier regime is back if its model's surprise is no more than this. Without a change, it is about 0.4.
AS_BEFORE = 0.7
MAX_KEPT = 4
# A change of fewer deviations than this is next to none.
STILL = 0.01
# The share of the known states, at each end of an observation's range, that counts as its edge, and the novelty of a gap.
EDGE, GAP = 0.005, math.log(2)
# A model does without rehearsal once it has as many steps as it was last fitted on, or this many.
ENOUGH_DATA = 2000
# A slope is believed once the new steps spread as widely as this many of the old ones did.
RIDGE = 10.0


def usual_limit(errors: Tensor) -> Tensor:
    """(outputs,) what a tenth of (n, outputs) held-out errors exceed, the oldest first. The last output is the reward.

    A model is far worse in some places, as at an impact, and an agent may stay in one. So for an observation the limit is at
    least that of normal errors with as long a tail. The newest steps have no say in that, since a change may have begun.
    """
    tail = errors[: math.ceil(0.75 * len(errors)), :-1].abs().quantile(0.99, dim=0)
    return errors.abs().quantile(0.9, dim=0).maximum(nn.functional.pad(tail / NORMAL_TAIL, (0, 1)))


def surprise(errors: Tensor, usual_error: Tensor, novelty: Tensor) -> Tensor:
    """(outputs,) the median error of new steps, as a share of the usual limit. Above 1, they speak for a change.

    The limit is wider where the members disagree: the model is known to be wrong there, whatever the plant does.

    :param errors: (n, outputs), scaled. ``novelty`` is (n,).
    """
    return (errors.abs() * (-2 * novelty[:, None]).exp()).median(0).values / usual_error.clamp(min=LEAST_ERROR)


def next_evidence(evidence: float, surprise: float, n_steps: int) -> float:
    """A cumulative sum (Page's CUSUM) of each step's surprise beyond 1, which never falls below 0."""
    return max(evidence + n_steps * (surprise - 1), 0.0)


def evidence_needed(size: int, n_steps: int) -> float:
    """What it takes to call a plant changed. The model of a large task, or of little data, is often wrong for a while."""
    return size**2 * (1 + (ENOUGH_DATA / max(n_steps, 1)) ** 2)


def _is_known(world: WorldModel, states: Tensor) -> Tensor:
    """(n,) whether each lies among the real states. The members may agree, and all be wrong, at their edge or in a gap."""
    units, n = world.units(), world.window.obs_size
    low, high = world.visited[:, :n].quantile(states.new_tensor([EDGE, 1 - EDGE]), dim=0)
    is_near = Coverage.of(units.scale_states(world.visited)).novelty(units.scale_states(states)) < GAP
    return is_near & ((states[:, :n] >= low) & (states[:, :n] <= high)).all(1)


def _surprise_of(world: WorldModel, new: Transitions, judges_reward: bool, excuses_novelty: bool = True) -> Tensor:
    (predicted, errors), units = world.assess(new), world.units()
    # The usual error of a column that seldom changes, such as a contact's, says nothing of its errors while it does.
    errors[:, :-1] *= ~world.is_held
    errors[:, -1] *= judges_reward
    if excuses_novelty:
        # A step that the model knows to be good, and that pays as the best do, has been found and has not changed.
        errors[:, -1] *= (new.reward < world.good_reward) | (new.reward - errors[:, -1] * units.reward_std < units.reward_mean)
        errors *= _is_known(world, new.obs)[:, None]
        # A column that all but stands still presses on a stop, such as a wall, which may lie very near to where it moved
        # freely. A frozen reading does not move at all, and that of a frozen plant moves by its sensor's noise.
        moves = (new.next_obs - new.obs)[:, : len(units.change_std)].abs()
        errors[:, :-1] *= (moves == 0) | (moves > STILL * units.change_std)
    usual = th.cat([world.usual_error[:-1], world.usual_error[-1:].clamp(min=LEAST_REWARD_ERROR)])
    return surprise(errors, usual, excuses_novelty * losses.novelty(predicted.epistemic_std, world.familiar))


def arrays_of(state: dict[str, Any]) -> dict[str, Any]:
    return tree_map_only(Tensor, lambda tensor: tensor.cpu().numpy().copy(), dict(state))


def _restore(module: nn.Module, arrays: dict[str, Any]) -> None:
    module.load_state_dict({name: part if name == "_extra_state" else th.as_tensor(part) for name, part in arrays.items()})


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
        self.n_unjudged = 0
        # False while the present regime has too little data for its model to be judged.
        self.is_settled = True

    def watch(self, task: Task, replay: Replay, data: Sequences) -> Change | None:
        """Judge the newest steps. The ledger and the networks follow any change."""
        world, ledger, judges_reward = task.world, replay.ledger, task.rules.reward_fn is None
        self.n_unjudged += ledger.n_new
        first = replay.first_of_last(self.n_unjudged)
        new = data.take(data.rows >= first).newest(ENOUGH_DATA)
        if (n_steps := len(new.rows)) < MIN_NEW_STEPS:
            return None
        self.n_unjudged, own = 0, _surprise_of(world, new.steps, judges_reward)
        is_in_doubt = not self.is_settled or own.max() > 1
        if is_in_doubt and (earlier := self._recognise(world, new.steps, judges_reward)) is not None:
            self._leave(self.before or _snapshot(task, ledger.regime))
            _restore(world, earlier["world"])
            _restore(task.policy, earlier["policy"])
            # Only more than half of these steps are known to be as before.
            ledger.enter(earlier["regime"], int(new.rows.median()))
            self.is_settled = True
            return Change(None, n_steps)
        if not self.is_settled:
            return None
        if self.before is None and is_in_doubt:
            self.before, self.onset = _snapshot(task, ledger.regime), int(new.rows.min())
        # A reward that has only been found is soon learned. One that contradicts the older steps stays wrong.
        learned = data.take((data.rows >= self.onset) & (data.rows < first)).newest(ENOUGH_DATA)
        is_lasting = self.before is not None and len(learned.rows) > 0
        own[-1].clamp_(max=float(_surprise_of(world, learned.steps, judges_reward)[-1]) if is_lasting else 1)
        self.evidence = next_evidence(self.evidence, float(own.max()), n_steps)
        if self.evidence == 0 and (is_lasting or not is_in_doubt):
            self.before = None
        if self.before is None or self.evidence <= evidence_needed(sum(world.window[:2]), world.n_fitted_on):
            return None
        self._leave(self.before)
        is_same_plant = bool(own[:-1].max() <= 1)
        ledger.plants.append(ledger.plants[ledger.regime] if is_same_plant else len(ledger.plants))
        ledger.enter(len(ledger.plants) - 1, self.onset)
        self.is_settled = False
        return Change(len(own) - 1 if is_same_plant else int(own[:-1].argmax()), n_steps)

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


def _snapshot(task: Task, regime: int) -> dict[str, Any]:
    return {"regime": regime, "world": arrays_of(task.world.state_dict()), "policy": arrays_of(task.policy.state_dict())}


def missing_share(n_steps: int, replay: Replay, world: WorldModel) -> float:
    """The share of its data that a model lacks, if it has so many steps."""
    needed = min(world.n_fitted_on, ENOUGH_DATA)
    return 0.0 if n_steps >= min(needed, replay.capacity) else 1 - n_steps / needed


def error_trend(inputs: Tensor, errors: Tensor, elsewhere: Tensor) -> Tensor:
    """The (m, outputs) errors to expect at other (m, inputs), by a ridge regression of (n, outputs) on (n, inputs).

    The largest tenth of the errors is cut down first, so that a rare jump does not tilt it.
    """
    limit = errors.abs().quantile(0.9, dim=0)
    errors, centre = errors.clamp(-limit, limit), inputs.mean(0)
    inputs, penalty = inputs - centre, RIDGE * th.eye(len(centre), device=centre.device)
    return errors.mean(0) + (elsewhere - centre) @ th.linalg.solve(inputs.T @ inputs + penalty, inputs.T @ errors)


def _corrected(task: Task, steps: Transitions, changed: Transitions | None) -> Transitions:
    """The model's own steps with its rewards and endings, moved by the trend of its errors on the steps since a change."""
    world, frame, n = task.world, task.frame(), task.world.window.obs_size
    units, trend = frame.units, steps.obs.new_zeros(n + 1)
    if changed is not None:
        errors, inputs = world.assess(changed)[1], units.scale(changed.obs, changed.action)
        trend = error_trend(inputs, errors, units.scale(steps.obs, steps.action))
    next_state = world.window.shift(steps.obs, steps.action, steps.next_obs[:, :n] + units.change_std * trend[..., :-1])
    parts = [steps.obs, steps.action, next_state]
    reward, ended = judge(eagerly, frame, world.outcomes(), Rules(None, None), parts, th.rand_like(steps.reward))
    return Transitions(steps.obs, steps.action, reward + units.reward_std * trend[..., -1], next_state, ended)


@th.no_grad()
def rehearsal(task: Task, missing: float, changed: Transitions | None) -> Transitions:
    """Steps from the remembered states, as the model itself predicts them, in place of the share that is ``missing``.

    Fitted on a few new episodes alone, it would forget every other state. These hold it in place wherever new data is
    silent, and give way where that speaks, since each fit starts from the predictions of the last.

    :param changed: The steps since the plant changed, if it has.
    """
    world, n = task.world, max(round(ENOUGH_DATA * missing), 1)
    steps = world.usual_steps(task.policy.actions).join(world.usual_steps(task.policy.actions))
    errors = world.held_out_errors[th.randint(len(world.held_out_errors), (len(steps.obs),))]
    steps = steps._replace(next_obs=steps.next_obs[:, : world.window.obs_size] + errors).take(th.randperm(len(errors))[:n])
    return task.priced(_corrected(task, steps, changed))


@th.no_grad()
def repriced(task: Task, data: Sequences, missing: float) -> Sequences:
    """Gives the steps from before a change of the reward the model's own guess. Enough for the ``missing`` share count."""
    steps, is_outdated, units = data.steps, ~data.is_priced, task.world.units()
    changed = steps.take(data.is_priced).take(slice(-ENOUGH_DATA, None))
    inputs = (units.scale(each.obs, each.action) for each in (changed, steps))
    trend = error_trend(next(inputs), task.world.assess(changed)[1][:, -1:], next(inputs))[:, 0]
    guess = units.reward_mean + units.reward_std * (
        task.world.outcomes().reward(units, steps.obs, steps.action, steps.next_obs) + trend
    )
    counts = th.rand_like(guess) < ENOUGH_DATA * missing / is_outdated.sum()
    rewards = th.where(is_outdated & (steps.terminated == 0), guess, steps.reward)
    return data._replace(steps=steps._replace(reward=rewards), is_priced=data.is_priced | counts)
