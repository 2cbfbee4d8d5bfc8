"""Looks ahead in the model before each real action, and overrules one that would break a limit."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from torch import Tensor

from sb3_ext.common.controller_copies import copy_controller
from sb3_ext.common.feedback import ControllerBank
from sb3_ext.common.spaces import Batch, take
from sb3_ext.plants.limits import Penalty
from sb3_ext.plants.task import Task
from sb3_ext.world.actions import Actions
from sb3_ext.world.imagine import Plan, unroll
from sb3_ext.world.losses import novelty

# It looks this many steps past the window of actions, and stays this many deviations of the model's error, and as many of
# its members' disagreement, inside a limit.
LOOK_AHEAD, BACK_OFF = 15, 3.0
N_BLENDS = 8
# Beyond this many deviations from what the data did in such a state, an action is held further from a limit. The least
# deviation lets a controller without noise be left, a little at a time.
USUAL_ACTIONS, LEAST_SPREAD = 2.0, 0.02
# A model without members is judged on this many draws.
N_DRAWS = 4


@th.no_grad()
def excess(
    task: Task, penalty: Penalty, state: Tensor, first: Tensor, then: Callable[[Tensor], Plan], back_off: float = BACK_OFF
) -> Tensor:
    """(n,) how far each of (n, dim(a)) first actions would lead past the back-off, summed over the steps.

    :param then: Gives the plan for the later steps, from each row's first action.
    """
    world, n_members = task.world, task.world.dynamics.n_elites or N_DRAWS
    rows, n_steps = first.repeat_interleave(n_members, 0), LOOK_AHEAD + world.window.n_actions
    later, deal, starts = (
        then(rows),
        world.dynamics.deal(len(rows), 0, th.Generator().manual_seed(0)),
        state.expand(len(rows), -1),
    )
    states, actions = unroll(
        task.frame(), world.predictor(), deal, starts, lambda i, seen: later(i, seen) if i else rows, n_steps
    )
    # The model errs more on a first step that is unlike the data, also where its members err alike.
    disagreement = novelty(world.predict(starts, rows).epistemic_std, world.familiar).exp()
    distance = ((rows - world.usual_action(state)) / world.action_spread.clamp(min=LEAST_SPREAD)).abs().amax(1) / USUAL_ACTIONS
    doubt = th.maximum(disagreement, distance).square().repeat(n_steps)
    margins = penalty.limits.margins(*(part.flatten(0, 1) for part in (states[:-1], actions, states[1:])))
    margins = margins / penalty.deviation + back_off * doubt[:, None]
    spread, mean = th.std_mean(margins.view(n_steps, len(first), n_members, -1), 2, correction=0)
    return (mean + back_off * spread).clamp(min=0).sum((0, 2))


def alternatives(actions: Actions, wanted: Tensor, backup: Tensor | None) -> Tensor:
    """(n, dim(a)) vectors, the nearest first: on the way to the backup's or, without one, to each end of each action."""
    if backup is not None:
        shares, ends = th.linspace(0, 1, N_BLENDS + 1)[1:-1], backup[None]
    else:
        axes = th.eye(len(wanted), dtype=th.bool, device=wanted.device)
        # A little beyond 1, so that a choice is not tied with the one that was wanted.
        shares, ends = th.linspace(0, 1, N_BLENDS // 2 + 1)[1:], th.cat([wanted.masked_fill(axes, end) for end in (-1, 1.001)])
    blends = wanted.lerp(ends[None], shares.to(wanted)[:, None, None]).flatten(0, 1)
    return actions.nearest(blends).clamp(-1, 1)


def choose(judge: Callable[[Tensor], Tensor], wanted: Tensor, others: Tensor, backup: Tensor | None) -> Tensor:
    """The wanted action if it is safe, or the nearest safe one of the others, or the backup's, or else the safest.

    :param judge: Gives the ``excess`` of some actions.
    """
    if (own := judge(wanted[None])) == 0:
        return wanted
    candidates, found = th.cat([wanted[None], others]), th.cat([own, judge(others)])
    if (found == 0).any():
        return candidates[(candidates - wanted).square().sum(1).masked_fill(found > 0, th.inf).argmin()]
    return candidates[found.argmin()] if backup is None else backup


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


def guard(
    task: Task, penalty: Penalty | None, states: Tensor, wanted: Tensor, reach: Tensor, backup: Backup | None, is_trained: bool
) -> Tensor:
    """The (environments, dim(a)) vectors to apply. A candidate is followed by the backup's actions.

    Without a backup, it is followed by the policy's or is held, whichever is safer. A backup may overshoot too, so where its
    own action is not safe, the nearest to it that is safe to hold takes its place. Failing that, it acts unless it
    is expected to break a limit outright. Then the nearest that is not does, or the one that breaks it least.

    :param penalty: None while there is no model to vouch for an action.
    :param reach: (2, environments, dim(a)) the least and the most that the vectors may be.
    :param is_trained: Whether the warm-up is over. Until then the model knows too little to overrule the backup.
    """
    policy = task.policy
    backups = None if backup is None else policy.to_vectors(backup.propose(task.raw(states))).clamp(*reach)
    if penalty is None:
        return wanted if backups is None else backups

    def one(env: int) -> Tensor:
        def then(first: Tensor) -> Plan:
            if backup is None:
                return lambda step, rows: policy.decide(policy.outer_scale()(rows), deterministic=True)
            bank = backup.continuations(env, policy.to_actions(first))
            return lambda step, rows: policy.within_reach(policy.to_vectors(bank(task.raw(rows))), rows)

        def if_held(first: Tensor) -> Tensor:
            return excess(task, penalty, state, first, lambda held: lambda step, rows: held)

        def judge(first: Tensor) -> Tensor:
            found = excess(task, penalty, state, first, then)
            return found.minimum(if_held(first)) if backup is None and found.any() else found

        def moves(start: Tensor, end: Tensor | None) -> Tensor:
            return alternatives(policy.actions, start, end).clamp(*reach[:, env])

        def toward(fallback: Tensor | None) -> Tensor:
            return choose(judge, wanted[env], moves(wanted[env], fallback), fallback)

        state = states[env, None]
        if backups is not None:
            best = toward(own := backups[env])
            if not (is_trained and best is own and judge(own[None]) > 0):
                return best
            others = moves(own, None)
            last_resort = choose(lambda first: excess(task, penalty, state, first, then, back_off=0), own, others, None)
            return choose(if_held, own, others, last_resort)
        # The moves toward the ends are coarse, so the best of them stands in for a backup's action.
        best = toward(None)
        return best if th.equal(best, wanted[env]) else toward(best)

    return th.stack([one(env) for env in range(len(states))])
