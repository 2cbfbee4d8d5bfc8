"""The one way by which an action reaches a plant. It owns the last action, the window, the backup and the shield."""

import contextlib
from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
import torch as th
from torch import Tensor

from sb3_ext.common.arguments import FunctionLike
from sb3_ext.common.feedback import ControllerBank, make_controller, pickled
from sb3_ext.common.spaces import Batch
from sb3_ext.plants import shield
from sb3_ext.plants.reckoning import reckon
from sb3_ext.plants.saved_functions import PYTHON, unpickle
from sb3_ext.plants.shield import Watch
from sb3_ext.plants.task import Task
from sb3_ext.world.policy import WindowPolicy

_CONTROLLERS, _TENSORS = ("warmup", "backup"), ("state", "last", "span", "reckoning", "past")


class Gate:
    """A lost step or a restart is a gap in the data, and changes nothing here. Only the end of an episode does."""

    def __init__(self) -> None:
        self.warmup: ControllerBank | None = None
        self.backup: shield.Backup | None = None
        # The plants' states, and the actions that they are under, which are NaN as an episode starts.
        self.state: Tensor | None = None
        self.last: Tensor | None = None
        # (2, environments, dim(a)) the least and the most of those and of any handed out since, which may have been applied.
        self.span: Tensor | None = None
        # What ``reckon`` has made of the readings of the step under way, and of the step before.
        self.reckoning: Tensor | None = None
        self.past: Tensor | None = None
        # Whether an action is out whose outcome has not been reported.
        self.is_pending = False
        self.n_guarded = self.n_overruled = 0

    def state_dict(self) -> dict[str, Any]:
        tensors = {name: None if (part := getattr(self, name)) is None else part.cpu().numpy().copy() for name in _TENSORS}
        controllers = {name: pickled(getattr(self, name)) for name in _CONTROLLERS}
        return vars(self) | tensors | controllers | {"python": PYTHON}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A controller that cannot be restored as it was starts afresh from its argument."""
        vars(self).update({name: state[name] for name in ("is_pending", "n_guarded", "n_overruled") if name in state})
        vars(self).update({name: th.tensor(state[name]) for name in _TENSORS if state.get(name) is not None})
        for name in _CONTROLLERS:
            with contextlib.suppress(Exception):
                setattr(self, name, unpickle(state[name], state.get("python")))

    def reset(self) -> None:
        """The environments are about to be."""
        self.warmup = self.backup = self.state = self.last = self.span = self.reckoning = self.past = None

    def branch(self, is_starting: np.ndarray) -> "Gate":
        """A gate that goes on from here and leaves this one as it is. Where an episode starts, it forgets the last one."""
        assert self.state is not None
        gate, is_starting = Gate(), np.broadcast_to(is_starting, len(self.state)).copy()
        if self.backup is not None:
            gate.backup = copy(self.backup)
            gate.backup.bank = self.backup.bank.copies(range(len(is_starting)))
            gate.backup.bank.reset(is_starting)
        if self.past is not None:
            gate.past = self.past.masked_fill(th.as_tensor(is_starting, device=self.past.device)[:, None], th.nan)
        return gate

    def _backup(self, task: Task, source: FunctionLike | None, n_envs: int) -> shield.Backup | None:
        if self.backup is None and source is not None:
            self.backup = shield.Backup(make_controller(source, "backup_policy"), n_envs, task.policy.action_space.shape or ())
        return self.backup

    def _hold(self, last: Tensor) -> None:
        self.last, self.span, self.is_pending = last, th.stack([last, last]), False

    def take_over(self, task: Task, obs: Tensor, last: Tensor, backup_policy: FunctionLike | None) -> None:
        """The plants are at rest under another's actions."""
        self.state, self.past = task.policy.window.rest(obs, last), None
        self._hold(last)
        if (backup := self._backup(task, backup_policy, len(obs))) is not None:
            backup.take_over(task.raw(obs), task.policy.to_actions(last))

    def see(self, policy: WindowPolicy, obs: Tensor) -> Tensor:
        """The states of the plants, which now show these flat observations. Those that are not finite stay as they were."""
        window, n = policy.window, obs.shape[1]
        if self.state is None or self.last is None or self.span is None or len(self.state) != len(obs):
            self.reset()
            self._hold(obs.new_full((len(obs), window.action_size), th.nan))
            self.state = window.start(obs)
            return self.state
        state, self.last, self.span = self.state.to(obs), self.last.to(obs), self.span.to(obs)
        obs, has_last = obs.where(obs.isfinite(), state[:, :n]), self.last[:, :1].isfinite()
        if state.shape[1] != window.size:
            state = th.where(has_last, window.rest(obs, self.last), window.start(obs))
        elif self.is_pending and not th.equal(obs, state[:, :n]):
            state = th.where(has_last, window.shift(state, self.last, obs), state)
        self.state = th.cat([obs, state[:, n:]], dim=1)
        return self.state

    def _reach(self, policy: WindowPolicy) -> Tensor:
        """(2, environments, dim(a)) the bounds of what is within the limit on a change, wherever the actuators really are."""
        assert self.span is not None
        most = th.inf if policy.actions.max_change is None else policy.actions.max_change
        low, high = (self.span[1] - most).nan_to_num(-1.0).clamp(min=-1), (self.span[0] + most).nan_to_num(1.0).clamp(max=1)
        # They cross if the limit has been tightened since.
        return th.where(low > high, policy.actions.nearest(self.span.mean(0)), th.stack([low, high]))

    def warm_up(self, task: Task, source: FunctionLike, states: Tensor) -> Tensor:
        """What the controller of the warm-up wants."""
        if self.warmup is None:
            shape = task.policy.action_space.shape or ()
            self.warmup = ControllerBank(make_controller(source, "warmup_policy"), len(states), shape, "warmup_policy")
        return task.policy.to_vectors(self.warmup(task.raw(states)))

    def admit(self, task: Task, wanted: Tensor | None, watch: Watch | None, holds: Tensor | None = None) -> Tensor:
        """The vectors to apply in the states that were last seen. Where none is ``wanted``, the last are.

        :param holds: (environments, 1) whether the wanted one is the last, for want of a reading.
        """
        assert self.state is not None and self.last is not None and self.span is not None
        reach, held = self._reach(task.policy), self.last.where(self.last.isfinite(), self.span[0])
        holds = th.zeros_like(held[:, :1], dtype=th.bool) if holds is None else holds
        if wanted is None or not wanted.isfinite().all():
            if held.isnan().any():
                raise ValueError("obs holds NaN or infinity, or the policy has given that, and there is no action to hold.")
            wanted, holds = held, th.ones_like(holds)
        actions = wanted = wanted.clamp(*reach)
        if watch is not None:
            backup, self.reckoning = self._backup(task, watch.backup_policy, len(wanted)), reckon(task, self.past, self.state)
            actions = shield.guard(task, watch, backup, shield.Request(self.state, self.reckoning, wanted, holds, reach))
            self.n_guarded += len(actions)
            self.n_overruled += int((actions != wanted).any(1).sum())
        self.span, self.is_pending = th.stack([self.span[0].fmin(actions), self.span[1].fmax(actions)]), True
        return actions

    def commit(self, policy: WindowPolicy, applied: Tensor, next_obs: Tensor, dones: np.ndarray) -> None:
        """These vectors were applied, and the plants now show these flat observations."""
        assert self.state is not None
        state, window = self.state.to(next_obs), policy.window
        next_obs, has_ended = (
            next_obs.where(next_obs.isfinite(), state[:, : window.obs_size]),
            th.as_tensor(dones).to(state.device)[:, None],
        )
        following = window.shift(state, applied, next_obs) if state.shape[1] == window.size else window.rest(next_obs, applied)
        self.state = th.where(has_ended, window.start(next_obs), following)
        self._hold(last := applied.masked_fill(has_ended, th.nan))
        self.past = None if self.reckoning is None else th.cat([self.reckoning.to(last), last], dim=1)
        self.reckoning = None
        if self.warmup is not None:
            self.warmup.reset(dones)
        if self.backup is not None and self.backup.asked is not None:
            is_own = ((policy.to_vectors(self.backup.asked[1]) - applied).abs() < 1e-5).all(1).cpu().numpy()
            self.backup.commit(policy.to_actions(applied), is_own | (self.warmup is not None), dones)
        elif self.backup is not None:
            self.backup.bank.reset(dones)


def predict(
    task: Task,
    watch: Watch | None,
    obs: Batch,
    state: tuple[np.ndarray, ...] | None,
    episode_start: np.ndarray | None,
    deterministic: bool,
    propose: Callable[[Tensor], Tensor] | None = None,
) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
    """The policy's ``predict`` through a gate of the caller's own, whose memory travels at the end of the state.

    :param propose: Gives the vectors in the policy's place.
    """
    gate, policy = Gate(), task.policy
    if state is not None and state[-1].dtype == object:
        gate, state = state[-1][0].branch(np.asarray(episode_start, bool)), state[:-1] or None

    def guard(states: Tensor, wanted: Tensor, holds: Tensor) -> Tensor:
        last, has_last = policy.window.last_action(states) if policy.window.n_actions > 0 else (wanted, wanted > 1)
        gate.state = states
        gate._hold(last.where(has_last, th.nan))
        actions = gate.admit(task, wanted if propose is None else wanted.where(holds, propose(states)), watch, holds)
        gate.commit(policy, actions, states[:, : policy.layout.size], np.zeros(len(states), bool))
        return actions

    actions, state = policy.predict(obs, state, episode_start, deterministic, guard)
    return actions, state if watch is None else (*(state or ()), np.array([gate]))
