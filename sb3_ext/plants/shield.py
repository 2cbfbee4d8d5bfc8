"""Looks ahead in the model before each real action, and overrules one that would break a limit."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import Tensor

from sb3_ext.common.arguments import FunctionLike
from sb3_ext.common.controller_copies import copy_controller
from sb3_ext.common.feedback import ControllerBank
from sb3_ext.common.spaces import Batch, take
from sb3_ext.plants.limits import Penalty, pile_up
from sb3_ext.plants.reckoning import Whereabouts, whereabouts
from sb3_ext.plants.task import Task
from sb3_ext.world.actions import Actions
from sb3_ext.world.imagine import Plan, unroll
from sb3_ext.world.losses import novelty
from sb3_ext.world.model import WorldModel

# It looks this many steps past the window of actions, and stays this many deviations of the model's error, and as many of
# its members' disagreement, inside a limit.
LOOK_AHEAD, BACK_OFF = 15, 3.0
# An action that is held for want of a reading need only stay this many inside.
HOLDING = 1.5
N_BLENDS = 8
# Beyond this many deviations from what the data did in such a state, an action is held further from a limit. The least
# deviation lets a controller without noise be left, a little at a time.
USUAL_ACTIONS, LEAST_SPREAD = 2.0, 0.02
# A model without members is judged on this many draws.
N_DRAWS = 4

# Gives the plan for the later steps, from each row's first action.
Sequel = Callable[[Tensor], Plan]
# Gives the (n,) ``excess`` of some first actions.
Judge = Callable[[Tensor], Tensor]


class Watch(NamedTuple):
    """What the shield works with.

    :param penalty: None while there is no model to vouch for an action.
    :param is_trained: Whether the warm-up is over. Until then the model knows too little to overrule the backup.
    :param is_planned: Whether the wanted actions keep the limits by themselves, as long as the readings are right.
    """

    penalty: Penalty | None
    backup_policy: FunctionLike | None
    max_outage: int
    is_trained: bool
    is_planned: bool = False


def doubt(world: WorldModel, state: Tensor, first: Tensor) -> Tensor:
    """(n,) at least 1. The model errs more on a first step that is unlike the data, also where its members err alike."""
    disagreement = novelty(world.predict(state.expand(len(first), -1), first).epistemic_std, world.familiar).exp()
    distance = (first - world.usual_action(state[None])) / world.action_spread.clamp(min=LEAST_SPREAD)
    return th.maximum(disagreement, distance.abs().amax(1) / USUAL_ACTIONS).square()


@th.no_grad()
def excess(
    task: Task, watch: Watch, start: Whereabouts, first: Tensor, doubts: Tensor, back_off: float, then: Sequel
) -> Tensor:
    """(n,) how far each of (n, dim(a)) first actions would lead past the back-off, summed over the steps.

    The plant stays under the action for as long as an outage may last, and the model's errors pile up meanwhile, as they
    do while a reading is in doubt.

    :param doubts: (n,) factors of the model's error.
    """
    world, penalty, n_members = task.world, watch.penalty, task.world.dynamics.n_elites or N_DRAWS
    assert penalty is not None
    rows = first.repeat_interleave(n_members, 0).repeat(len(start.states), 1)
    later, starts = then(rows), start.states.repeat_interleave(len(first) * n_members, 0)

    def plan(step: int, seen: Tensor) -> Tensor:
        return later(step, seen) if step > watch.max_outage else rows

    deal = world.dynamics.deal(len(rows), 0, th.Generator().manual_seed(0))
    n_steps = watch.max_outage + LOOK_AHEAD + world.window.n_actions
    states, actions = unroll(task.frame(), world.predictor(), deal, starts, plan, n_steps)
    margins = penalty.limits.margins(*(part.flatten(0, 1) for part in (states[:-1], actions, states[1:]))) / penalty.deviation
    spread, mean = th.std_mean(margins.view(n_steps * len(start.states), len(first), n_members, -1), 2, correction=0)
    dead_time, n_blind = world.window.n_actions, watch.max_outage + min(start.n_blind, LOOK_AHEAD)
    piling = pile_up(dead_time + n_blind) / pile_up(dead_time)
    return (mean + back_off * (spread + piling * doubts[:, None])).clamp(min=0).sum((0, 2))


def blends(actions: Actions, reach: Tensor, start: Tensor, ends: Tensor, n_blends: int = N_BLENDS) -> Tensor:
    """(n, dim(a)) vectors within reach, on the way from the ``start`` to each of the (ends, dim(a))."""
    shares = th.linspace(0, 1, n_blends + 1)[1:].to(start)
    return actions.nearest(start.lerp(ends[None], shares[:, None, None]).flatten(0, 1)).clamp(*reach)


def choose(judge: Judge, wanted: Tensor, candidates: Tensor) -> tuple[Tensor, bool]:
    """The safest of the candidates, and of those the nearest to the wanted action, and whether it is safe."""
    found = judge(candidates).nan_to_num(th.inf)
    distances = (candidates - wanted).square().sum(1).masked_fill(found > found.min(), th.inf)
    return candidates[distances.argmin()], bool(found.min() == 0)


def search(judge: Judge, actions: Actions, reach: Tensor, start: Tensor) -> tuple[Tensor, bool]:
    """A safe action near the ``start``, or else the safest that is found, and whether it is safe.

    One number at a time moves toward an end of its range. Those moves are coarse, so one is then taken back as far as is safe.
    """
    axes, best = th.eye(len(start), dtype=th.bool, device=start.device), start
    for _ in axes:
        # A little beyond 1, so that a choice is not tied with the present one.
        here, ends = best, th.cat([best.masked_fill(axes, end) for end in (-1, 1.001)])
        best, is_safe = choose(judge, start, th.cat([here[None], blends(actions, reach, here, ends, N_BLENDS // 2)]))
        if is_safe or th.equal(best, here):
            break
    if not is_safe or th.equal(best, start):
        return best, is_safe
    ends = start.where(axes, best)[best != start]
    return choose(judge, start, th.cat([best[None], blends(actions, reach, best, ends)]))


class Backup:
    """Copies of the backup controller, one for each environment, that follow the plant while another acts on it.

    One with a ``track(obs, action)`` is told each action that was applied. Any other keeps a step's change of its state only
    if that brings its output no further from the applied action, so that an integrator does not wind up.
    """

    def __init__(self, controller: Any, n_envs: int, shape: tuple[int, ...]) -> None:
        self.bank = ControllerBank(copy_controller(controller, "backup_policy"), n_envs, shape, "backup_policy")
        # The observations of the step under way, and the controllers after they answered those.
        self.asked: tuple[Batch, np.ndarray, ControllerBank] | None = None

    def propose(self, obs: Batch) -> np.ndarray:
        stepped = self.bank.copies(range(len(self.bank.controllers)))
        self.asked = obs, stepped(obs), stepped
        return self.asked[1]

    def take_over(self, obs: Batch, applied: np.ndarray) -> None:
        """Tell those that can be told which actions the plants are under."""
        for env, controller in enumerate(self.bank.controllers):
            if hasattr(controller, "track"):
                controller.track(take(obs, env), applied[env])

    def continuations(self, env: int, first: np.ndarray) -> ControllerBank:
        """One copy for each of these actions, as it would be after that was applied."""
        assert self.asked is not None
        obs, _, stepped = self.asked
        copies = stepped.copies([env] * len(first))
        for controller, action in zip(copies.controllers, first, strict=True):
            if hasattr(controller, "track"):
                controller.track(take(obs, env), action)
        return copies

    def commit(self, applied: np.ndarray, is_in_control: np.ndarray, dones: np.ndarray) -> None:
        if self.asked is not None:
            obs, proposed, stepped = self.asked
            for env, controller in enumerate(stepped.controllers):
                if hasattr(controller, "track"):
                    controller.track(take(obs, env), applied[env])
                elif not is_in_control[env]:
                    again = stepped.copies([env]).ask(0, take(obs, env))
                    if np.linalg.norm(again - applied[env]) > np.linalg.norm(proposed[env] - applied[env]):
                        continue
                self.bank.controllers[env] = controller
        self.asked = None
        self.bank.reset(dones)


class Outlook(NamedTuple):
    """What may follow the next action on one plant."""

    task: Task
    watch: Watch
    backup: Backup | None
    env: int
    start: Whereabouts

    def follow(self, first: Tensor) -> Plan:
        """The backup's actions, or else the policy's."""
        policy = self.task.policy
        if self.backup is None:
            return lambda step, rows: policy.decide(policy.outer_scale()(rows), deterministic=True)
        bank = self.backup.continuations(self.env, policy.to_actions(first))
        return lambda step, rows: policy.within_reach(policy.to_vectors(bank(self.task.raw(rows))), rows)

    def judge(self, first: Tensor, may_hold: bool = False, doubts: bool = True, back_off: float = BACK_OFF) -> Tensor:
        """The ``excess`` of these actions if they are followed or, where that may be and is safer, if they are held."""
        factors = doubt(self.task.world, self.start.states[-1], first) if doubts else first.new_ones(len(first))
        of = partial(excess, self.task, self.watch, self.start, first, factors, back_off)
        found = of(self.follow)
        return found.minimum(of(lambda held: lambda step, rows: held)) if may_hold and found.any() else found


def decide(outlook: Outlook, wanted: Tensor, fallback: Tensor | None, reach: Tensor) -> Tensor:
    """The wanted action if it is safe, or else the nearest safe one on the way to the backup's or, without one, anywhere.

    A backup may overshoot too. The nearest to its action is then sought that keeps the back-off, however unusual that is.
    Failing that, the backup acts unless it is expected to break a limit outright.

    While a reading is in doubt, an action must be safe whether that is right or wrong. If none is, the likelier counts.

    :param fallback: The backup's action.
    """
    actions, start, judge = outlook.task.policy.actions, outlook.start, partial(outlook.judge, may_hold=fallback is None)
    if judge(wanted[None]) == 0:
        return wanted
    if fallback is None:
        found, is_safe = search(judge, actions, reach, wanted)
    else:
        found, is_safe = choose(judge, wanted, blends(actions, reach, wanted, fallback[None]))
        if not is_safe and not outlook.watch.is_trained:
            return fallback
        if not is_safe:
            found, is_safe = search(partial(judge, may_hold=True, doubts=False), actions, reach, fallback)
    if not is_safe and len(start.states) > 1:
        return decide(outlook._replace(start=start._replace(states=start.states[-1:])), wanted, fallback, reach)
    if is_safe or fallback is None:
        return found
    return search(partial(judge, doubts=False, back_off=0), actions, reach, fallback)[0]


class Request(NamedTuple):
    """What the gate asks of the shield, with a row for each environment.

    :param reckoning: From ``reckon``.
    :param holds: Whether the wanted vector is the last one, for want of a reading.
    :param reach: (2, environments, dim(a)) the least and the most that the vectors may be.
    """

    states: Tensor
    reckoning: Tensor
    wanted: Tensor
    holds: Tensor
    reach: Tensor


def guard(task: Task, watch: Watch, backup: Backup | None, request: Request) -> Tensor:
    """The (environments, dim(a)) vectors to apply. One that is held stays, unless it is about to break a limit."""
    states, reckoning, wanted, holds, reach = request
    backups = None if backup is None else task.policy.to_vectors(backup.propose(task.raw(states))).clamp(*reach)
    if watch.penalty is None:
        return wanted if backups is None else wanted.where(holds, backups)
    vectors = wanted.clone()
    for env, state in enumerate(states):
        outlook = Outlook(task, watch, backup, env, whereabouts(task.world, state, reckoning[env]))
        if holds[env]:
            stays = not (watch.is_trained and outlook.judge(wanted[env, None], True, doubts=False, back_off=HOLDING).any())
        else:
            stays = watch.is_planned and len(outlook.start.states) == 1
        if not stays:
            vectors[env] = decide(outlook, wanted[env], None if backups is None else backups[env], reach[:, env])
    return vectors
