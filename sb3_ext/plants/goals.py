"""Goal environments: their own rules, and steps with goals that were reached (Andrychowicz et al. 2017)."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from sb3_ext.checkpoint.environments import apply_to_first
from sb3_ext.offpolicy.observations import ObservationLayout
from sb3_ext.offpolicy.transitions import Transitions
from sb3_ext.plants.task import Task
from sb3_ext.world.user_functions import UserFunction

# The share of the real steps on which a rule may be wrong, as it is by rounding on the edge of a goal.
TOLERANCE = 0.005


def goal_columns(layout: ObservationLayout) -> tuple[list[int], list[int]]:
    """Those of the achieved and of the desired goal. Any other task has none."""
    if not {"achieved_goal", "desired_goal"} <= layout.parts.keys():
        return [], []
    return layout.columns("achieved_goal", ""), layout.columns("desired_goal", "")


class GoalRule:
    """``compute_reward`` or ``compute_terminated`` as a ``reward_fn``. One that takes no batch is asked row by row."""

    def __init__(self, env: VecEnv, method: str) -> None:
        self.env, self.method = env, method

    def _ask(self, *arguments: Any) -> np.ndarray:
        # An error would end a subprocess, so it comes back as the answer.
        answer = apply_to_first(self.env, _call, self.method, *arguments)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def __call__(self, obs: Any, action: Tensor, next_obs: Any) -> np.ndarray:
        return self._ask(next_obs["achieved_goal"].numpy(), obs["desired_goal"].numpy())


def _call(env: Any, method: str, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray | Exception:
    try:
        function = env.get_attr(method, 0)[0] if isinstance(env, VecEnv) else env.get_wrapper_attr(method)
        answer = np.asarray(function(achieved, desired, np.full(len(achieved), {})), np.float32)
        # A constant is right for every row if it also is for a goal that is met.
        if answer.shape == () and answer == function(desired[0], desired[0], {}) == function(achieved[0], desired[0], {}) == 0:
            return np.zeros(len(achieved), np.float32)
        if answer.size != len(achieved):
            answer = np.array([function(*pair, {}) for pair in zip(achieved, desired, strict=True)], np.float32)
        return answer.ravel()
    except Exception as error:
        return error


def disagrees(task: Task, rule: UserFunction, steps: Transitions, actual: Tensor) -> bool:
    is_wrong = ~th.isclose(task.ask(rule, steps), actual, rtol=1e-3, atol=1e-4 * float(actual.abs().max()))
    return int(is_wrong.sum()) > 1 + TOLERANCE * len(actual)


def in_hindsight(task: Task, steps: Transitions, ahead: Tensor) -> Transitions:
    """Each step with a goal that was reached in it, or later in its episode.

    :param ahead: How many of the steps from each one on follow each other.
    """
    (achieved, desired), termination_fn = goal_columns(task.policy.layout), task.rules.termination_fn
    later = th.arange(len(ahead), device=ahead.device) + (th.rand(len(ahead), device=ahead.device) * ahead).long()
    obs, next_obs = steps.obs.clone(), steps.next_obs.clone()
    obs[:, desired] = next_obs[:, desired] = steps.next_obs[later][:, achieved]
    steps = task.priced(steps._replace(obs=obs, next_obs=next_obs))
    return steps if termination_fn is None else steps._replace(terminated=task.ask(termination_fn, steps))
