"""The way from what an actor wants to the action that the plant gets: the user's controllers, noise and the shield."""

import pickle
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise
from torch import Tensor

from sb3_ext.common.arguments import FunctionLike
from sb3_ext.common.feedback import ControllerBank, make_controller, pickled
from sb3_ext.hmbsac import shield
from sb3_ext.hmbsac.replay import Replay
from sb3_ext.hmbsac.selection import Step
from sb3_ext.hmbsac.task import Task

# An applied action counts as another than the actor's if some part of their vectors differs by this much.
FAR = 0.1


class Orders(NamedTuple):
    """Who is to act.

    :param controller: The one of the warm-up, while that lasts. Without one, actions are random if ``is_random``.
    :param is_trial: Whether the actor on trial takes the first environment.
    :param deterministic: Whether ``predict``'s actor takes all, without noise.
    """

    controller: FunctionLike | None
    is_random: bool
    is_trial: bool
    is_optimistic: bool
    deterministic: bool
    noise: ActionNoise | None


class Acting:
    """Holds the controllers that are at work, and what was wanted in the step under way."""

    def __init__(self) -> None:
        self.warmup: ControllerBank | None = None
        self.backup: shield.Backup | None = None
        self.wanted: list[float] | None = None
        self.n_guarded = self.n_overruled = 0

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {name: pickled(getattr(self, name)) for name in ("warmup", "backup")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state | {name: state[name] and pickle.loads(state[name]) for name in ("warmup", "backup")})

    def _proposed(self, task: Task, states: Tensor, orders: Orders, space: spaces.Space) -> Tensor:
        policy = task.policy
        if orders.controller is not None:
            if self.warmup is None:
                controller = make_controller(orders.controller, "warmup_policy")
                self.warmup = ControllerBank(controller, len(states), space.shape or (), "warmup_policy")
            return policy.to_vectors(self.warmup(task.raw(states)))
        if orders.is_random:
            return policy.to_vectors(np.array([space.sample() for _ in states]))
        seen = policy.normalized(states, task.normalize)
        if orders.deterministic:
            return policy.decide(seen, policy.chosen)
        if not orders.is_trial:
            return policy.decide(seen, optimistic=orders.is_optimistic)
        tried = policy.decide(seen[:1], policy.tried)
        return tried if len(seen) == 1 else th.cat([tried, policy.decide(seen[1:])])

    @th.no_grad()
    def want(self, task: Task, states: Tensor, orders: Orders, space: spaces.Space) -> Tensor:
        """(environments, dim(a)) vectors. Random ones are drawn from ``space``."""
        actions = self._proposed(task, states, orders, space)
        if orders.noise is not None and not orders.deterministic:
            noisy = actions + actions.new_tensor(orders.noise()).view(-1, actions.shape[1])
            actions = task.policy.actions.nearest(noisy.clamp(-1, 1))
        actions = task.policy.within_reach(actions, states)
        self.wanted = None if orders.deterministic else actions[0].tolist()
        return actions

    @th.no_grad()
    def guard(
        self, task: Task, states: Tensor, wanted: Tensor, backup_policy: FunctionLike | None, is_trained: bool
    ) -> Tensor:
        """What the shield lets through of the ``wanted`` vectors."""
        if task.limits is not None and not task.keeper.deviations and len(task.world.held_out_starts) > 0:
            # The limits are new, and no fit has measured the model's errors at them yet.
            task.keeper.measure(task.limits, task.world, task.world.held_out_steps())
        policy, penalty, backups = task.policy, task.penalty(), None
        if backup_policy is not None:
            shape = policy.action_space.shape or ()
            self.backup = self.backup or shield.Backup(make_controller(backup_policy, "backup_policy"), len(states), shape)
            backups = policy.within_reach(policy.to_vectors(self.backup.propose(task.raw(states))), states)
        if penalty is None or task.world.n_fits == 0:
            # A policy whose limits are new, and cannot be judged yet, leaves the plant to the backup.
            return backups if backups is not None and is_trained else wanted
        actions = shield.guard(task, penalty, states, wanted, self.backup, backups, is_trained)
        self.n_guarded += len(states)
        self.n_overruled += int((actions != wanted).any(1).sum())
        return actions

    @th.no_grad()
    def finish_step(self, task: Task, replay: Replay, applied: np.ndarray) -> Step:
        """Tell the controllers and the record of the limits of the newest step in the buffer.

        :param applied: Its actions, in the environment's units.
        :return: The first environment's step, with the reward that the agent maximises.
        """
        policy, buffer, last = task.policy, replay.buffer, replay.buffer.pos - 1
        vectors, dones, reward = policy.to_vectors(applied), buffer.dones[last] > 0, float(buffer.rewards[last, 0])
        if self.warmup is not None:
            self.warmup.reset(dones)
        if self.backup is not None and self.backup.asked is not None:
            is_own = ((policy.to_vectors(self.backup.asked[1]) - vectors).abs() < 1e-5).all(1).cpu().numpy()
            self.backup.commit(applied, is_own | (self.warmup is not None), dones)
        if task.limits is not None or task.reward_fn is not None:
            steps, penalty = replay.priced(replay.newest(1)), task.penalty()
            reward = float((steps.reward - (0 if penalty is None else penalty(steps.obs, steps.action, steps.next_obs)))[0])
            if task.limits is not None:
                task.keeper.count(task.limits.of(steps))
        wanted, self.wanted = self.wanted, None
        is_overruled = wanted is None or np.abs(vectors[0].cpu().numpy() - wanted).max() > FAR
        return Step(reward, bool(dones[0] and not buffer.timeouts[last, 0]), bool(dones[0]), bool(is_overruled))
