"""Collects rollouts with a stateful policy, and runs PPO's epochs over them."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from sb3_ext.common.arguments import require_between, require_booleans, require_numbers
from sb3_ext.common.border import Border
from sb3_ext.common.descent import descend
from sb3_ext.common.losses import clipped_surrogate, settled_scale, standardized
from sb3_ext.common.outliers import REACH, find_spikes, report_spikes
from sb3_ext.common.reward_unit import RewardTotals
from sb3_ext.common.schedules import ScheduleLike
from sb3_ext.common.spaces import Batch, concatenate, map_parts, stack
from sb3_ext.onpolicy.base import ExtOnPolicy
from sb3_ext.onpolicy.stateful_policy import State, StatefulPolicy, reset_state
from sb3_ext.onpolicy.units import follow_units, turn_on_scaling


@dataclass(frozen=True)
class Rollout:
    """Tensors are (steps, envs, ...).

    :param record: The policy's record of each step.
    :param following: The same of the observation that each step led to, which is the final one where an episode ended.
    :param advantage_bonus: What a callback added to the buffer's advantages. ``return_bonus`` is alike.
    """

    first_state: State
    observations: Batch
    actions: Tensor
    rewards: Tensor
    dones: Tensor
    terminations: Tensor
    record: dict[str, Tensor]
    following: dict[str, Tensor]
    advantage_bonus: Tensor | float = 0.0
    return_bonus: Tensor | float = 0.0


class StatefulPPO(ExtOnPolicy):
    """Arguments not listed here are PPO's. A subclass supplies ``train``, and may call ``_optimize`` from it.

    :param target_kl: An update ends once the policy has moved 1.5 times this far. None sets no limit.
    :param settling_threshold: Once the advantages' deviation is below this share of its mean so far, the learning rate falls
        in proportion. On a solved task they are only noise, which standardising and Adam would both blow up. 0 turns it off.
    """

    _action_spaces: ClassVar[tuple[type[spaces.Space], ...]] = (
        spaces.Box,
        spaces.Discrete,
        spaces.MultiDiscrete,
        spaces.MultiBinary,
    )
    policy: StatefulPolicy  # type: ignore[assignment]
    _with_weights = ("_n_rollouts", "_mean_deviation")
    _reward_totals = RewardTotals()

    def __init__(
        self,
        batch_size: int,
        n_epochs: int,
        clip_range: ScheduleLike,
        normalize_advantage: bool,
        _init_setup_model: bool,
        target_kl: float | None = None,
        settling_threshold: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            use_sde=False, sde_sample_freq=-1, _init_setup_model=False, supported_action_spaces=self._action_spaces, **kwargs
        )
        self.batch_size = batch_size
        self.n_epochs = n_epochs
        self.clip_range = clip_range
        self.normalize_advantage = normalize_advantage
        self.target_kl = target_kl
        self.settling_threshold = settling_threshold
        # The rollouts so far, and the mean deviation of their advantages.
        self._n_rollouts, self._mean_deviation = 0, 0.0
        if _init_setup_model:
            self._setup_model()

    def _check_settings(self) -> None:
        super()._check_settings()
        require_booleans(self, "normalize_advantage")
        require_between("clip_range", self._now("clip_range"), 0, math.inf)
        require_numbers(self, 0, math.inf, "settling_threshold")
        require_numbers(self, 0, math.inf, "target_kl", unless=(None,))

    def _setup_model(self) -> None:
        turn_on_scaling(self)
        super()._setup_model()
        self._state = self.policy.initial_state(self.n_envs)

    def _on_env_reset(self) -> None:
        self._state = self.policy.initial_state(self.n_envs)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        callback.on_rollout_start()
        env = Border(env, self._last_obs)
        first_state, steps, finals = self._state, [], []
        ended, timed_out = np.zeros((2, n_rollout_steps, env.num_envs), bool)
        for index in range(n_rollout_steps):
            with th.no_grad():
                obs_tensor = obs_as_tensor(self._last_obs, self.device)  # type: ignore[arg-type]
                actions, state, record = self.policy.step(obs_tensor, self._state)
            # Callbacks know them by PPO's names.
            values, log_probs = record["value"][:, None], record["log_prob"]
            clipped_actions = self.policy.to_env_actions(actions)
            new_obs, rewards, dones, infos = env.step(clipped_actions)
            self.num_timesteps += env.num_envs
            callback.update_locals(locals())
            if not callback.on_step():
                self._state = reset_state(state, dones)
                return False
            self._update_info_buffer(infos, dones)

            steps.append(record | {"actions": actions})
            ended[index], timed_out[index] = dones, [info.get("TimeLimit.truncated", False) for info in infos]
            if len(rows := np.flatnonzero(dones)):
                finals.append((stack([infos[row]["terminal_observation"] for row in rows]), [part[rows] for part in state]))
            stored = actions.cpu().numpy(), rewards, self._last_episode_starts, values, log_probs
            rollout_buffer.add(self._last_obs, *stored)  # type: ignore[arg-type]
            self._last_obs, self._last_episode_starts, self._state = new_obs, dones, reset_state(state, dones)

        self._rollout = self._assemble(first_state, steps, finals, ended, ended & ~timed_out)
        values = self._rollout.following["value"][-1, :, None]
        rollout_buffer.compute_returns_and_advantage(values, dones)
        unedited = [array.copy() for array in (rollout_buffer.rewards, rollout_buffer.advantages, rollout_buffer.returns)]
        callback.update_locals(locals())
        callback.on_rollout_end()
        self._take_over_edits(*unedited)
        return True

    def _take_over_edits(self, rewards: np.ndarray, advantages: np.ndarray, returns: np.ndarray) -> None:
        """A subclass works out advantages of its own, so what a callback changed in the buffer's is added to those."""
        buffer = self.rollout_buffer
        bonuses = buffer.advantages - advantages, buffer.returns - returns
        # If they changed, any new rewards are in them already, as in PPO.
        counted = rewards if np.any(bonuses) else buffer.rewards
        own, advantage, total = (th.as_tensor(array, dtype=th.float32, device=self.device) for array in (counted, *bonuses))
        self._rollout = replace(self._rollout, rewards=own, advantage_bonus=advantage, return_bonus=total)

    @th.no_grad()
    def _assemble(
        self,
        first_state: State,
        steps: list[dict[str, Tensor]],
        finals: list[Any],
        dones: np.ndarray,
        terminations: np.ndarray,
    ) -> Rollout:
        record = {name: th.stack([step[name] for step in steps]) for name in steps[0]}
        actions, buffer = record.pop("actions"), self.rollout_buffer
        # One look ahead, whose state is thrown away, serves the last observations and all the final ones.
        observations, states = zip((self._last_obs, self._state), *finals, strict=True)
        state = tuple(map(th.cat, zip(*states, strict=True)))
        ahead = self.policy.step(obs_as_tensor(concatenate(list(observations)), self.device), state, deterministic=True).record
        rewards, ended, terminated = (
            th.as_tensor(array, device=self.device) for array in (buffer.rewards, dones, terminations)
        )
        following = {name: th.cat([record[name][1:], ahead[name][None, : self.n_envs]]) for name in record}
        for name, values in following.items():
            values[ended] = ahead[name][self.n_envs :]
        seen = map_parts(lambda part: th.as_tensor(part, device=self.device), buffer.observations)
        return Rollout(first_state, seen, actions, rewards, ended, terminated, record, following)

    @abstractmethod
    def train(self) -> None: ...

    def _in_return_units(self, rollout: Rollout) -> Rollout:
        """The rollout with its rewards divided by a typical return. Call it once for each."""
        self._reward_totals = self._reward_totals.plus(rollout.rewards.cpu().numpy(), rollout.dones.cpu().numpy())
        self.logger.record("train/return_unit", unit := self._reward_totals.unit(self.gamma))
        return replace(
            rollout, **{name: getattr(rollout, name) / unit for name in ("rewards", "advantage_bonus", "return_bonus")}
        )

    def _step_scale(self, advantage: Tensor) -> float:
        """Take note of a rollout's advantages, and return the share of the learning rate that they are worth."""
        deviation = advantage.std(correction=0).item()
        if deviation <= REACH * self._mean_deviation or not self._has_bad_reward():
            self._n_rollouts += 1
            self._mean_deviation += (deviation - self._mean_deviation) / self._n_rollouts
        scale = settled_scale(deviation, self.settling_threshold * self._mean_deviation)
        self.logger.record("train/advantage_std", deviation)
        self.logger.record("train/step_scale", scale)
        return scale

    def _has_bad_reward(self) -> bool:
        """One spike would make every later rollout seem settled. A large reward at an episode's end is taken to be meant."""
        rewards = self.rollout_buffer.rewards[..., None]
        spikes = find_spikes(rewards)
        if spikes.any():
            spikes &= ~self._rollout.dones.cpu().numpy()[..., None]
        report_spikes("the rewards", rewards, spikes)
        return bool(spikes.any())

    def _surrogate(self, log_ratio: Tensor, advantage: Tensor) -> Tensor:
        """PPO's loss for each sample, at the present settings."""
        advantage = standardized(advantage) if self.normalize_advantage else advantage
        return clipped_surrogate(log_ratio, advantage, self._now("clip_range"))

    def _whole_sequences(self) -> Iterator[Tensor]:
        """Minibatches for a recurrent policy: as many environments' whole rollouts as fit in ``batch_size``, or one."""
        yield from th.randperm(self.n_envs, device=self.device).split(max(self.batch_size // self.n_steps, 1))

    def _optimize(
        self, minibatches: Callable[[], Iterable[Any]], losses: Callable[[Any], dict[str, Tensor]], scale: float = 1.0
    ) -> None:
        """Descend ``losses(minibatch)["loss"]`` for ``n_epochs``, and log the mean of every entry.

        As in PPO, the update ends at the first minibatch whose "approx_kl" exceeds 1.5 times ``target_kl``.

        :param scale: A factor on the learning rate.
        """
        limit = self.target_kl
        stops = None if limit is None else lambda figures: figures["approx_kl"].item() > 1.5 * limit
        descend(self, (map(losses, minibatches()) for _ in range(self.n_epochs)), stops, scale)
        # Only after the update, which needs the policy to be the one that gathered the rollout.
        follow_units(self.policy, self._rollout.observations)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_state"]
