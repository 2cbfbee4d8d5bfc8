"""Turns what a user passes to ``simulate`` and ``estimate_return`` into states and plans, and asks."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import Tensor

from sb3_ext.common.arguments import require_between, require_count
from sb3_ext.common.controller_copies import copy_controller
from sb3_ext.common.feedback import ControllerBank, make_controller
from sb3_ext.common.normalization import ObservationStatistics
from sb3_ext.common.playing import acting
from sb3_ext.common.spaces import Batch, conform, length, require_within, take
from sb3_ext.plants.forecast import Forecaster, ReturnEstimate, Simulation
from sb3_ext.world.imagine import Plan
from sb3_ext.world.policy import WindowPolicy

Answer = TypeVar("Answer", Simulation, ReturnEstimate)

NO_PAST = "The model has a history, and no past was given, so the forecast starts as an episode does."


def checked_actions(policy: WindowPolicy, actions: Any, name: str) -> Tensor:
    actions = conform(name, actions, policy.action_space, batched=True)
    require_within(name, actions, policy.action_space)
    return policy.to_vectors(actions)


def first_state(policy: WindowPolicy, obs: Batch, past: tuple[Batch, np.ndarray] | None) -> Tensor:
    """(1, size), from one observation and the steps that led up to it."""
    flat = policy.layout.flatten(take(conform("obs", obs, policy.observation_space), None), policy.device)
    if past is None:
        return policy.window.start(flat)
    if not isinstance(past, tuple | list) or len(past) != 2:
        raise ValueError(f"past must be (observations, actions), with one of each for every earlier step. Got {type(past)}.")
    earlier = conform("past[0]", past[0], policy.observation_space, batched=True)
    actions = checked_actions(policy, past[1], "past[1]")
    if length(earlier) != len(actions):
        raise ValueError(f"past has {length(earlier)} observations and {len(actions)} actions. Leave obs itself out of it.")
    seen = th.cat([policy.layout.flatten(earlier, policy.device), flat])[-policy.window.length - 1 :]
    state = policy.window.start(seen[:1])
    for action, next_obs in zip(actions[len(actions) + 1 - len(seen) :], seen[1:], strict=True):
        state = policy.window.shift(state, action[None], next_obs[None])
    return state


def start_states(policy: WindowPolicy, obs: Batch, n_particles: int) -> Tensor:
    """(particles, size) from one observation or many. Each starts equally many episodes, and at least one."""
    try:
        batch = take(conform("start_observations", obs, policy.observation_space), None)
    except ValueError:
        batch = conform("start_observations", obs, policy.observation_space, batched=True)
    states = policy.window.start(policy.layout.flatten(batch, policy.device))
    return states.repeat(-(-n_particles // len(states)), 1)


def known_future(
    policy: WindowPolicy, exogenous: Any, columns: list[int], n_steps: int, name: str = "exogenous"
) -> Tensor | None:
    """(steps, 1, size) next observations, which are NaN where they are not known.

    :param columns: Those that were declared exogenous, in their order.
    :param name: The argument to blame. A planner's "future" may have any length: its last row is held.
    """
    if exogenous is None:
        return None
    if isinstance(exogenous, Mapping):
        given = [(policy.layout.columns(key, "exogenous"), values) for key, values in exogenous.items()]
    else:
        given = [(columns, exogenous)]
    known = th.full((n_steps, 1, policy.layout.size), th.nan, device=policy.device)
    for some, values in given:
        if not some or not set(some) <= set(columns):
            raise ValueError("Only the future of columns that the model was told are exogenous can be given.")
        values = conform(name, values, spaces.Box(-np.inf, np.inf, (len(some),)), batched=True)
        if len(values) != n_steps and name != "future":
            raise ValueError(
                f"exogenous must have a row for what is seen after each of the {n_steps} actions, got {len(values)}."
            )
        known[:, 0, some] = th.as_tensor(values[np.minimum(np.arange(n_steps), len(values) - 1)], device=policy.device)
    return known


def _bare(policy: Any) -> Any:
    """A copy. One of our own has no shield, like its exported file. A planner's ``predict`` changes nothing in it."""
    if getattr(policy, "_plans", False):
        return policy
    return copy_controller(policy.policy if isinstance(getattr(policy, "policy", None), WindowPolicy) else policy, "policy")


def policy_plans(own: WindowPolicy, policy: Any, starts: Tensor, see: Callable[[Tensor], Batch]) -> Callable[[int], Plan]:
    """Each call gives ``policy`` as at the start of an episode. The user's own object is never stepped."""
    shape = own.action_space.shape or ()

    def make_actor(n_particles: int) -> Callable[[int, Tensor], np.ndarray]:
        if not hasattr(policy, "predict"):
            bank = ControllerBank(copy_controller(make_controller(policy, "policy"), "policy"), n_particles, shape, "policy")
            return lambda step, state: bank(see(state))
        normalizer = policy.get_vec_normalize_env() if isinstance(policy, BaseAlgorithm) else None
        if normalizer is None and getattr(policy, "_expects_normalized_obs", False):
            raise ValueError("policy was trained on normalised observations: load it with its VecNormalize.")
        statistics, act = ObservationStatistics(normalizer), acting(_bare(policy))
        return lambda step, state: np.reshape(
            act(statistics.normalize(own.to_observations(state)), np.full(len(state), step == 0)), (-1, *shape)
        )

    def make_plan(n_particles: int) -> Plan:
        actor = make_actor(n_particles)
        return lambda step, state: own.to_vectors(actor(step, state))

    first, space = make_actor(len(starts[:16]))(0, starts[:16]), own.action_space
    if not isinstance(space, spaces.Box):
        conform("policy's actions", first, space, batched=True)
    elif (abs(first - first.clip(space.low, space.high)) > space.high - space.low).reshape(len(first), -1).any(1).all():
        warnings.warn(
            f"policy gives actions such as {first[0]}, far outside {space}. They may be in other units.", stacklevel=3
        )
    return make_plan


def _with_warning(answer: Answer) -> Answer:
    if answer.doubts:
        warnings.warn(f"The data may not support this forecast. {' '.join(answer.doubts)}", stacklevel=4)
    return answer


def simulate(
    forecaster: Forecaster,
    obs: Batch,
    actions: np.ndarray,
    n_particles: int,
    exogenous: Any,
    past: tuple[Batch, np.ndarray] | None,
) -> Simulation:
    require_count("n_particles", n_particles)
    task, policy = forecaster.task, forecaster.task.policy
    state, vectors = first_state(policy, obs, past), checked_actions(policy, actions, "actions")
    known = known_future(policy, exogenous, task.exogenous, len(vectors))
    result = forecaster.simulate(state.expand(n_particles, -1), vectors, known)
    result.doubts += (NO_PAST,) * (past is None and policy.window.length > 0)
    return _with_warning(result)


def estimate_return(
    forecaster: Forecaster, policy: Any, obs: Batch, n_steps: int, n_particles: int, beta: float, gamma: float
) -> ReturnEstimate:
    require_count("n_particles", n_particles)
    require_count("n_steps", n_steps)
    require_between("beta", beta, 0, np.inf)
    require_between("gamma", gamma, 0, 1)
    task = forecaster.task
    states = start_states(task.policy, obs, n_particles)
    plans = policy_plans(task.policy, policy, states, task.raw)
    return _with_warning(forecaster.estimate_return(states, plans, n_steps, beta, gamma))
