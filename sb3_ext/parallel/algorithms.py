"""Turns one of SB3's models into one worker's part of a data-parallel one."""

import functools
import math
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ProgressBarCallback
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutBufferSamples, TrainFrequencyUnit
from stable_baselines3.common.utils import explained_variance

from sb3_ext.checkpoint.callback_state import walk
from sb3_ext.common.descent import descend
from sb3_ext.common.losses import approximate_kl, clipped_surrogate
from sb3_ext.common.patching import shadowed
from sb3_ext.common.safeguards import OffPolicySafeguards, Safeguards, safeguarded
from sb3_ext.common.saved_models import same_setting
from sb3_ext.common.spaces import parts
from sb3_ext.common.stopping import Stateless
from sb3_ext.common.threads import training_threads
from sb3_ext.parallel import statistics
from sb3_ext.parallel.messages import plain_or_text
from sb3_ext.parallel.workers import Workers

Model = TypeVar("Model", bound=BaseAlgorithm)

SUPPORTED = (A2C, DDPG, DQN, PPO, SAC, TD3)
# If these differed, so would the workers' weights or their numbers of exchanges.
_SHARED_SETTINGS = (
    *("num_timesteps", "_total_timesteps", "_n_updates", "n_envs", "n_steps", "n_epochs", "batch_size", "train_freq"),
    *("gradient_steps", "policy_delay", "target_update_interval", "tau", "max_grad_norm", "target_kl", "normalize_advantage"),
)


def data_parallel(model: Model, workers: Workers) -> Model:
    """Make ``model`` train together with those of the other workers, and return it.

    Every worker builds the same model on an environment of its own, and calls ``learn`` with the same total, which counts
    the steps of them all. The leader's weights are the start. Any other worker gets a seed of its own, and logs nothing.

    :param model: An A2C, DDPG, DQN, PPO, SAC or TD3.
    :param workers: From ``torchrun_workers``.
    """
    attach(model, workers)
    if not workers.is_leader:
        model.verbose, model.tensorboard_log = 0, None
        if model.seed is not None:
            # Not seed + rank, which is the seed of the leader's next environment.
            model.seed = int(np.random.SeedSequence([model.seed, workers.rank]).generate_state(1)[0] // 2)
    return model


def attach(model: BaseAlgorithm, workers: Workers) -> None:
    """The same for a model that has its seed and its logger already, as from a checkpoint."""
    plain = vars(type(model)).get("_plain_class", type(model))
    require_supported(plain)
    if isinstance(model, DQN) and model.train_freq.unit == TrainFrequencyUnit.EPISODE:  # type: ignore[union-attr]
        raise ValueError("With several workers, DQN's train_freq must count steps, or their target networks would differ.")
    model.__class__ = _parallel_class(plain)
    vars(model)["_workers"] = workers


def require_supported(cls: type) -> None:
    # Not their subclasses, whose updates may hold anything.
    if cls not in SUPPORTED:
        raise ValueError(
            f"{cls.__name__} cannot train on several workers. These can: {', '.join(c.__name__ for c in SUPPORTED)}."
        )


@functools.cache
def _parallel_class(cls: type[BaseAlgorithm]) -> type:
    mixin = {A2C: ParallelA2C, PPO: ParallelPPO}.get(cls, ParallelOffPolicy)
    return type(cls)(cls.__name__, (mixin, safeguarded(cls)), {"_plain_class": cls})  # type: ignore[misc]


class _CountAllSteps(Stateless):
    """Adds the other workers' steps to the counter, before any other callback reads it."""

    def __init__(self, n_others: int) -> None:
        super().__init__()
        self.n_others = n_others

    def _on_training_start(self) -> None:
        self._bars = [callback for callback in walk(self.locals["callback"]) if isinstance(callback, ProgressBarCallback)]

    def _on_step(self) -> bool:
        self.model.num_timesteps += self.n_others * self.training_env.num_envs
        for bar in self._bars:
            bar.pbar.update(self.n_others * self.training_env.num_envs)
        return True


class Parallel(Safeguards):
    """The workers meet at each optimiser step, to average their gradients, and after each rollout, to pool what they saw."""

    _workers: Workers
    _shared_moments: list[RunningMeanStd]
    _new_episodes: list[dict[str, Any]]

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_workers", "_shared_moments", "_new_episodes", "_all_are_ready"]

    def learn(self, *args: Any, **kwargs: Any) -> Any:
        with training_threads(self.policy, n_processes=self._workers.local_size):
            return super().learn(*args, **kwargs)  # type: ignore[safe-super]

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        callbacks, counter = super()._init_callback(callback, progress_bar), _CountAllSteps(self._workers.size - 1)
        assert isinstance(callbacks, CallbackList)
        counter.init_callback(self)
        callbacks.callbacks.insert(0, counter)
        return callbacks

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self._copy_leader()
        result = super()._setup_learn(*args, **kwargs)
        own = {name: plain_or_text(vars(self).get(name)) for name in _SHARED_SETTINGS}
        own["learning_rate"] = self.lr_schedule(1)
        everyones = self._workers.gather(own)
        for name in own:
            if not all(same_setting(settings[name], everyones[0][name]) for settings in everyones):
                raise ValueError(
                    f"{name.strip('_')} differs between the workers: {[settings[name] for settings in everyones]}"
                )
        # The first reset has given each worker's statistics observations of their own.
        self._pool(0, False)
        return result

    def _running_statistics(self) -> list[RunningMeanStd]:
        wrapper = self._vec_normalize_env
        return [] if wrapper is None else [wrapper.ret_rms, *(parts(wrapper.obs_rms).values() if wrapper.norm_obs else ())]

    def _copy_leader(self) -> None:
        loose, running = [recursive_getattr(self, n) for n in self._get_torch_save_params()[1]], self._running_statistics()
        parameters, tensors, moments = self._workers.leaders((self.get_parameters(), loose, [*map(vars, running)]))
        if not self._workers.is_leader:
            self.set_parameters(parameters)
            for own, leaders in zip(loose, tensors, strict=True):
                own.data.copy_(leaders)
            for rms, given in zip(running, moments, strict=True):
                vars(rms).update(given)
        self._shared_moments, self._new_episodes = [rms.copy() for rms in running], []

    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        super()._update_info_buffer(infos, dones)
        for info, done in zip(infos, np.zeros(len(infos), bool) if dones is None else dones, strict=True):
            if done or info.get("episode"):
                # A monitor's ``info_keywords`` may hold anything.
                episode = {key: plain_or_text(value) for key, value in info.get("episode", {}).items()} or None
                self._new_episodes.append({"episode": episode, "is_success": info.get("is_success") if done else None})

    def _pool(self, n_steps: int, stops: bool) -> tuple[int, bool]:
        """Pool the statistics and the finished episodes. Returns the steps of all workers, and whether any of them stops."""
        pairs = list(zip(self._shared_moments, self._running_statistics(), strict=True))
        news = [statistics.news(*pair) for pair in pairs]
        totals = self._workers.sum(np.concatenate([[n_steps, stops, len(self._new_episodes)], *news]))
        (all_steps, n_stopping, n_episodes), *all_news, _ = np.split(totals, np.cumsum([3, *map(len, news)]))
        for (shared, own), added in zip(pairs, all_news, strict=True):
            statistics.add_news(shared, added)
            vars(own).update(vars(shared.copy()))
        if n_episodes > 0:
            for rank, infos in enumerate(self._workers.gather(self._new_episodes)):
                if rank != self._workers.rank:
                    super()._update_info_buffer(infos, np.ones(len(infos), bool))
            self._new_episodes = []
        return int(all_steps), n_stopping > 0

    def _end_rollout(self, first_step: int, stops: bool) -> tuple[int, bool]:
        """The counter has assumed that all workers take equally many steps, which episodes and callbacks may undo."""
        n_steps, stops = self._pool((self.num_timesteps - first_step) // self._workers.size, stops)
        self.num_timesteps = first_step + n_steps
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        return n_steps, stops

    def _update(self, *args: Any, **kwargs: Any) -> None:
        super().train(*args, **kwargs)  # type: ignore[misc]

    def train(self, *args: Any, **kwargs: Any) -> None:
        max_norm = vars(self).get("max_grad_norm")

        def before_step(optimizer: th.optim.Optimizer, *_: Any) -> None:
            weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
            self._workers.average([weight.grad for weight in weights])
            if max_norm is not None:
                th.nn.utils.clip_grad_norm_(weights, max_norm)

        # It is the averaged gradient that must be clipped, so SB3's own clipping is turned off.
        with ExitStack() as hooks, shadowed(self, max_grad_norm=math.inf):
            for name in self._get_torch_save_params()[0]:
                if isinstance(optimizer := recursive_getattr(self, name), th.optim.Optimizer):
                    hooks.enter_context(optimizer.register_step_pre_hook(before_step))
            self._update(*args, **kwargs)
        # Those of batch normalisation.
        if running := [buffer for name, buffer in self.policy.named_buffers() if "running_" in name]:
            self._workers.average(running)


class ParallelOnPolicy(Parallel):
    """SB3 would standardise advantages, and stop early, by this worker's samples alone."""

    rollout_buffer: Any
    normalize_advantage: bool

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> bool:
        first_step = self.num_timesteps
        goes_on = super().collect_rollouts(*args, **kwargs)  # type: ignore[misc]
        return not self._end_rollout(first_step, not goes_on)[1]

    def _standardized(self, advantages: th.Tensor) -> th.Tensor:
        if not self.normalize_advantage:
            return advantages
        own = advantages.double()
        count, total, squares = self._workers.sum([own.numel(), own.sum().item(), own.square().sum().item()])
        deviation = math.sqrt(max(squares - total**2 / count, 0) / max(count - 1, 1))
        return (advantages - total / count) / (deviation + 1e-8)


class ParallelA2C(ParallelOnPolicy):
    def _update(self) -> None:
        self.rollout_buffer.advantages = self._standardized(th.as_tensor(self.rollout_buffer.advantages)).numpy()
        with shadowed(self, normalize_advantage=False):
            super()._update()


class ParallelPPO(ParallelOnPolicy):
    def _figures(self: Any, batch: RolloutBufferSamples) -> dict[str, th.Tensor]:
        """PPO's losses, under its names."""
        actions = batch.actions.long().flatten() if isinstance(self.action_space, spaces.Discrete) else batch.actions
        values, log_prob, entropy = self.policy.evaluate_actions(batch.observations, actions)
        values, log_ratio, clip_range = values.flatten(), log_prob - batch.old_log_prob, self._now("clip_range")
        if self.clip_range_vf is not None:
            values = values.clamp(batch.old_values - self._now("clip_range_vf"), batch.old_values + self._now("clip_range_vf"))
        policy_loss = clipped_surrogate(log_ratio, self._standardized(batch.advantages), clip_range).mean()
        value_loss, entropy_loss = (values - batch.returns).square().mean(), (log_prob if entropy is None else -entropy).mean()
        return {
            "loss": policy_loss + self.ent_coef * entropy_loss + self.vf_coef * value_loss,
            "policy_gradient_loss": policy_loss,
            "value_loss": value_loss,
            "entropy_loss": entropy_loss,
            "approx_kl": approximate_kl(log_ratio),
            "clip_fraction": (log_ratio.expm1().abs() > clip_range).float().mean(),
        }

    def _update(self: Any) -> None:
        buffer, workers = self.rollout_buffer, self._workers

        def is_far(figures: dict[str, th.Tensor]) -> bool:
            return workers.sum([figures["approx_kl"].item()])[0] / workers.size > 1.5 * self.target_kl

        stops = None if self.target_kl is None else is_far
        descend(self, (map(self._figures, buffer.get(self.batch_size)) for _ in range(self.n_epochs)), stops)
        self.logger.record("train/explained_variance", explained_variance(buffer.values.ravel(), buffer.returns.ravel()))
        for name in ("clip_range", "clip_range_vf"):
            if getattr(self, name) is not None:
                self.logger.record(f"train/{name}", self._now(name))
        if hasattr(self.policy, "log_std"):
            self.logger.record("train/std", self.policy.log_std.exp().mean().item())


class ParallelOffPolicy(Parallel, OffPolicySafeguards):
    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self._all_are_ready = False
        return super()._setup_learn(*args, **kwargs)

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> Any:
        first_step = self.num_timesteps
        rollout = super().collect_rollouts(*args, **kwargs)
        n_steps, stops = self._end_rollout(first_step, not rollout.continue_training)
        return rollout._replace(episode_timesteps=max(n_steps // self._workers.size, 1), continue_training=not stops)

    def _on_step(self) -> None:
        if not isinstance(self, DQN):
            return super()._on_step()
        # DQN counts the steps of its own environments alone.
        with shadowed(self, target_update_interval=self.target_update_interval // self._workers.size):
            super()._on_step()

    def _data_needed(self) -> int:
        return super()._data_needed() // self._workers.size

    def _ready_to_train(self) -> bool:
        if not self._all_are_ready:
            buffer = self.replay_buffer
            # HER samples from finished episodes alone, and more workers make the warm-up shorter for each.
            is_ready = super()._ready_to_train() and (not isinstance(buffer, HerReplayBuffer) or buffer.ep_length.any())
            self._all_are_ready = self._workers.sum([is_ready])[0] == self._workers.size
        return self._all_are_ready
