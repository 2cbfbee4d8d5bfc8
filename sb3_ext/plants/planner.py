"""Finds the best actions on the learned model: by a quadratic programme around the last plan, and by trying others."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import Tensor
from torch.nn import functional as F

from sb3_ext.offpolicy.compiler import eagerly
from sb3_ext.offpolicy.losses import reach_chances
from sb3_ext.plants.accuracy import mean_step
from sb3_ext.plants.planner_maths import curvature, knots, quiet_weight, solve_qp
from sb3_ext.plants.reckoning import least_jump
from sb3_ext.plants.task import Task
from sb3_ext.world.actions import Levels
from sb3_ext.world.imagine import judge

# A plan is improved this often at most. Each round tries these shares of the programme's step, and so many variations.
N_ROUNDS, SHARES, N_VARIATIONS = 3, np.array([[1], [0.5], [0.2]]), 60
# In an action's range of [-1, 1]: the step of a first difference, a change of the plan that calls for another round, and
# a move that is quiet, however still the data's actions were.
NUDGE, UNSETTLED, QUIET = 0.02, 0.1, 0.02
# The share of each step's error that goes into the estimate of the load.
LOAD_FILTER = 0.03
# A plan stays this many of the model's errors inside a limit, which counts this much more than the reward.
BACK_OFF, FIRMNESS = 4.0, 1e4


class Situation(NamedTuple):
    """
    :param state: (1, size), with a past action.
    :param load: (1, observations) what is added to every predicted step.
    :param future: (horizon, observations) those that are known, with NaN for the others.
    """

    state: Tensor
    load: Tensor
    future: Tensor


class Prices(NamedTuple):
    """What each action's squared move costs, how far inside each step's limits to stay, and what a squared excess costs."""

    moves: np.ndarray
    back_off: np.ndarray
    excess: float


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().double().numpy()


class Planner:
    """For one fit of the model. It keeps nothing from call to call, and the same question always gets the same plan.

    :param move_costs: In the environment's units, or None for the least that keep the actions quiet.
    :param usual_moves: Of the vectors in the data. An action is quiet if noise moves it no more.
    """

    def __init__(
        self, task: Task, horizon: int, gamma: float, move_costs: list[float] | None, usual_moves: Sequence[float]
    ) -> None:
        self.task, self.horizon, self.frame, self.predict = task, horizon, task.frame(), mean_step(task)
        self.window, self.actions, self.outcomes = task.world.window, task.policy.actions, task.world.outcomes()
        self.is_smooth = isinstance(self.actions, Levels) and self.actions.counts is None
        self.discounts = gamma ** th.arange(horizon, device=task.policy.device)[:, None]
        self.is_linear = bool(task.world.dynamics.share == 0)
        self.move_costs = None if move_costs is None else np.array(move_costs)
        self.quiet = np.maximum(usual_moves or np.zeros(self.actions.size), QUIET)
        # Feedback answers what goes wrong later, so the errors that count stop growing.
        errors = task.world.errors_ahead[0]
        self.errors = errors[th.arange(horizon).clamp(max=min(horizon // 4, len(errors) - 1))]
        self.least_jump, self.n_failures = least_jump(task.world), 0

    def next_load(self, load: Tensor, previous: Tensor, state: Tensor) -> Tensor:
        """After the step between these two states. A spike moves it no more than the least that counts as one."""
        error = state[:, : self.window.obs_size] - self.predict(previous, self.window.last_action(state)[0])
        error = error.where(~self.task.world.is_exogenous, 0.0)
        return load.lerp(error.clamp(load - self.least_jump, load + self.least_jump), LOAD_FILTER)

    def roll(self, now: Situation, plans: Tensor) -> list[Tensor]:
        """(plans, horizon, ...) states, actions and next states."""
        states = [now.state.expand(len(plans), -1)]
        for action, known, is_free in zip(plans.unbind(1), now.future, now.future.isnan(), strict=True):
            next_obs = th.where(is_free, self.predict(states[-1], action) + now.load, known)
            states.append(self.window.shift(states[-1], action, next_obs))
        return [(path := th.stack(states, 1))[:, :-1], plans, path[:, 1:]]

    def _judge(self, *steps: Tensor) -> tuple[Tensor, Tensor]:
        rules = self.task.rules
        if rules.reward_fn is None or rules.termination_fn is not None or self.frame.units.endings[0].isfinite():
            return judge(eagerly, self.frame, self.outcomes, rules, list(steps))
        return (reward := rules.reward_fn(self.actions, *steps).nan_to_num(0.0, 0.0, 0.0)), th.zeros_like(reward)

    def _margins(self, paths: list[Tensor]) -> np.ndarray:
        steps, limits = [part.flatten(0, 1) for part in paths], self.task.limits
        return np.zeros((len(paths[0]), 0)) if limits is None else _array(limits.margins(*steps)).reshape(len(paths[0]), -1)

    def _costs(self, paths: list[Tensor]) -> np.ndarray:
        reward, ending = (part.view(-1, self.horizon).T for part in self._judge(*(part.flatten(0, 1) for part in paths)))
        return -_array(self.discounts * reward * reach_chances(1 - ending)[:-1]).sum(0)

    def _back_off(self, path: list[Tensor]) -> np.ndarray:
        n = self.window.obs_size
        errors = F.pad(th.eye(n).to(self.errors)[:, None] * self.errors, (0, self.window.size - n, 0, 0, 1, 0))
        margins = self._margins([*(part.expand(n + 1, -1, -1) for part in path[:2]), path[2] + errors])
        return BACK_OFF * np.linalg.norm(margins[1:] - margins[0], axis=0)

    def _moves(self, now: Situation, plans: Tensor) -> np.ndarray:
        """(plans, horizon, actions) in the environment's units."""
        last = self.window.last_action(now.state)[0].expand(len(plans), 1, -1)
        return np.diff(_array(self.actions.to_env(th.cat([last, plans], 1))), axis=1)

    def _programme(self, now: Situation, plan: Tensor) -> tuple[Tensor, Prices]:
        """Plans on the way to the best one for the model's linear response around this one."""
        (at, lines), window, actions = knots(self.horizon), self.window, self.actions
        assert isinstance(actions, Levels)
        n, size, x = window.obs_size, window.action_size, _array(plan[at]).ravel()
        k, half = len(x), _array(actions.high - actions.low) / 2

        def spread(points: np.ndarray) -> Tensor:
            return plan.new_tensor(lines @ points.reshape(len(points), -1, size))

        # The response to each knot, and to a deviation of each observation's error.
        nudges = np.vstack([np.zeros(k + n), np.eye(k + n), -np.eye(k + n)])
        errors = plan.new_tensor(nudges[:, k:]) * self.errors[0]
        state = now.state + F.pad(errors.repeat(1, 1 + min(window.n_changes, 1)), (0, window.size))[:, : window.size]
        paths = self.roll(Situation(state, now.load + LOAD_FILTER * errors, now.future), spread(x + NUDGE * nudges[:, :k]))
        costs, margins, path = self._costs(paths), self._margins(paths), [part[0] for part in paths]
        values: list[Any] = [costs, margins, *paths]
        gradient, sides, *slopes = ((v[1 : k + n + 1] - v[k + n + 1 :]) / (2 * NUDGE) for v in values)
        hessian = curvature(lambda *steps: -self.discounts * self._judge(*steps)[0].view(self.horizon, -1), path, slopes, n)
        scale = max(hessian.diagonal()[:k].max(), abs(gradient[:k]).max()) or 1.0
        pushes, hessian, sides = NUDGE * hessian[:k, k:] / scale, hessian[:k, :k] / scale + 1e-6 * np.eye(k), sides[:k].T
        changes, moved = np.diff(lines, axis=0, prepend=0), self._moves(now, path[1][None])[0] / half
        if self.move_costs is None:
            weights = np.full(size, quiet_weight(hessian, np.kron(changes.T @ changes, np.eye(size)), pushes, self.quiet))
        else:
            weights = 2 * self.move_costs * half**2 / scale
        hessian = hessian + np.kron(changes.T @ changes, np.diag(weights))
        gradient = gradient[:k] / scale + (changes.T @ moved * weights).ravel()
        give, back_off = (np.square(sides).sum(1).max(initial=0) or 1.0) / FIRMNESS, self._back_off(path)
        firm, room = [np.eye(k), -np.eye(k)], [1 - x, 1 + x]
        if actions.max_change is not None:
            rates, most = np.kron(changes[at], np.eye(size)), _array(actions.max_change)
            firm, room = [*firm, rates, -rates], [*room, (most - moved[at]).ravel(), (most + moved[at]).ravel()]
        gives = np.r_[np.zeros(k * len(firm)), np.full(len(sides), give)]
        step = solve_qp(hessian, gradient, np.vstack([*firm, sides]), np.concatenate([*room, -margins[0] - back_off]), gives)
        prices = Prices(scale * weights / (2 * half**2), back_off, scale / (2 * give))
        return spread((x + SHARES * step).clip(-1, 1)), prices

    def _variations(self, plan: Tensor, generator: th.Generator) -> Tensor:
        """Each holds other actions over one or two stretches, which tend to be soon and short."""
        steps, plans = th.arange(self.horizon), plan.expand(N_VARIATIONS, -1, -1)
        for n in (N_VARIATIONS, N_VARIATIONS // 2):
            first, length = (th.rand(2, N_VARIATIONS, 1, generator=generator).square() * self.horizon).long()
            is_new = (first <= steps) & (steps <= first + length) & (th.arange(N_VARIATIONS) < n)[:, None]
            others = th.randn(N_VARIATIONS, plan.shape[1], generator=generator).to(plan)
            others = self.actions.nearest(others.clamp(-1, 1) if isinstance(self.actions, Levels) else others)
            plans = th.where(is_new[..., None].to(plan.device), others[:, None], plans)
        return plans

    def _within_reach(self, now: Situation, plans: Tensor) -> Tensor:
        if (most := self.actions.max_change) is None:
            return plans
        steps = [self.window.last_action(now.state)[0]]
        for action in plans.unbind(1):
            steps.append(action.clamp(steps[-1] - most, steps[-1] + most))
        return th.stack(steps[1:], 1)

    def _improve(self, now: Situation, plan: Tensor, generator: th.Generator) -> Tensor:
        steps, prices = self._programme(now, plan) if self.is_smooth else (plan[None][:0], None)
        plans = self._within_reach(now, th.cat([plan[None], steps, self._variations(plan, generator)]))
        paths = self.roll(now, plans)
        costs, margins = self._costs(paths), self._margins(paths)
        if prices is None:
            scale, back_off = np.ptp(costs) or 1.0, self._back_off([part[0] for part in paths])
            moves = np.array(scale / FIRMNESS) if self.move_costs is None else self.move_costs
            prices = Prices(moves, back_off, FIRMNESS * scale / (margins.var(0).max(initial=0) or 1.0))
        costs += (prices.moves * self._moves(now, plans) ** 2).sum((1, 2))
        costs += prices.excess * np.square((margins + prices.back_off).clip(min=0)).sum(1)
        return plans[np.nan_to_num(costs, nan=np.inf).argmin()]

    @th.no_grad()
    def plan(self, now: Situation, last_plan: Tensor) -> Tensor:
        """(horizon, dim(a)) vectors, from the plan of a step ago. If the solver fails, that one goes on."""
        generator = th.Generator().manual_seed(0)
        plan = last_plan[th.arange(1, self.horizon + 1).clamp(max=len(last_plan) - 1)]
        for _ in range(N_ROUNDS):
            try:
                before, plan = plan, self._improve(now, plan, generator)
            except (np.linalg.LinAlgError, th.linalg.LinAlgError) as error:
                warnings.warn(f"The planner's solver has failed, so the last plan goes on: {error}", stacklevel=2)
                self.n_failures += 1
                break
            if self.is_smooth and (self.is_linear or (plan - before)[: self.horizon // 2 + 1].abs().max() < UNSETTLED):
                break
        return plan
