"""Behaviour cloning: supervised learning of the expert's actions."""

import copy
import math
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from torch import Tensor

from sb3_ext.common.arguments import arguments_for, require_between, require_integers
from sb3_ext.common.pipeline import ObservationPipeline
from sb3_ext.common.safeguards import safeguarded
from sb3_ext.common.schedules import ScheduleLike
from sb3_ext.common.spaces import SpacesOnly, default_policy, refuse_shifted
from sb3_ext.common.stopping import learning
from sb3_ext.common.threads import training_threads
from sb3_ext.demonstrations.data import Demonstrations
from sb3_ext.demonstrations.loading import DemonstrationsLike
from sb3_ext.gail import cloning
from sb3_ext.gail.imitating import Imitating
from sb3_ext.gail.policies import SCALED_POLICIES

SelfBC = TypeVar("SelfBC", bound="BC")
Model = TypeVar("Model", bound=BaseAlgorithm)

MAX_HOLDOUT = 4096
# The noise of a stochastic action is the clone's own error, but no less than this share of the actions' deviation.
LEAST_NOISE = 0.01


def held_out_rows(expert: Demonstrations, ratio: float) -> np.ndarray:
    """(steps,) flags of evenly spread whole episodes. With too few of them, each is cut into five stretches first."""
    episodes, lengths = np.cumsum(expert.ages == 0) - 1, np.diff(expert.ends, prepend=0)
    groups = episodes if len(lengths) * ratio >= 1 else 5 * episodes + 5 * expert.ages // lengths[episodes]
    flags = np.floor((groups + 1) * ratio + 1e-9) > np.floor(groups * ratio + 1e-9)
    return flags & ~flags.all()


class BC(Imitating):
    """It takes no step in the environment: a "timestep" is one gradient step, and ``learn`` may end before its total.

    :param demonstrations: As for ``GAIL``. They need actions.
    :param holdout_ratio: The share of the episodes that is kept back to judge by. At 0, ``learn`` takes all its steps.
    :param check_freq: Gradient steps between two looks at the held-out episodes.
    :param patience: Checks without progress that end training. The policy then returns to its best weights.
    :param policy_kwargs: Those of PPO's policy. By default it has two layers of 256, with ReLU.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = SCALED_POLICIES
    policy: ActorCriticPolicy

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None,
        demonstrations: DemonstrationsLike = None,
        *,
        learning_rate: ScheduleLike = 1e-3,
        batch_size: int = 256,
        holdout_ratio: float = 0.2,
        check_freq: int = 100,
        patience: int = 20,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        kinds = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
        super().__init__(**arguments_for(BaseAlgorithm, locals()), support_multi_env=True, supported_action_spaces=kinds)
        self.policy_kwargs = {"net_arch": {"pi": [256, 256], "vf": []}, "activation_fn": th.nn.ReLU} | self.policy_kwargs
        self.demonstrations = demonstrations
        self.batch_size = batch_size
        self.holdout_ratio = holdout_ratio
        self.check_freq = check_freq
        self.patience = patience
        # The best held-out loss of this run, the weights that had it, and the checks since.
        self._best: tuple[float, dict[str, Tensor], int] | None = None
        if _init_setup_model:
            self._setup_model()
            if demonstrations is not None:
                self._expert_data()

    @classmethod
    def from_spaces(cls: type[SelfBC], observation_space: spaces.Space, action_space: spaces.Space, **kwargs: Any) -> SelfBC:
        """A model for a user who has no environment. ``kwargs`` are the constructor's."""
        policy = kwargs.pop("policy", default_policy(observation_space))
        return cls(policy, SpacesOnly(observation_space, action_space), **kwargs)

    def _check_settings(self) -> None:
        super()._check_settings()
        refuse_shifted(self, self.observation_space, self.action_space)
        require_integers(self, 1, "batch_size", "check_freq", "patience")
        require_between("holdout_ratio", self.holdout_ratio, 0, 0.5)

    def _setup_model(self) -> None:
        self._check_settings()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        with self._building_policy():
            self.policy = self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **self.policy_kwargs)  # type: ignore[assignment]
        self.policy.to(self.device)

    def learn(
        self: SelfBC,
        total_timesteps: int = 50_000,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfBC:
        """Take at most ``total_timesteps`` gradient steps. Callbacks see each as a step, and each check as a rollout's end."""
        expert = self._expert_data()
        assert self.env is not None
        pipeline, is_held_out = ObservationPipeline(self.env), held_out_rows(expert, self.holdout_ratio)
        train_rows, holdout_rows = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
        holdout_rows = holdout_rows[:: len(holdout_rows) // MAX_HOLDOUT + 1]
        if self._n_updates == 0:
            cloning.scale_by_expert(self.policy, expert, pipeline, always=True)
        else:
            cloning.adapt_to_expert(self.policy, expert, pipeline)
        batches = cloning.Batches(self.policy, expert, pipeline)
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name or type(self).__name__, progress_bar
        )
        with training_threads(self.policy), learning(self):
            callback.on_training_start(locals(), globals())
            goes_on = True
            while goes_on and self.num_timesteps < total_timesteps:
                callback.on_rollout_start()
                goes_on = self._descend(batches, train_rows, total_timesteps, callback)
                goes_on &= self._check(batches, holdout_rows if len(holdout_rows) else train_rows[:MAX_HOLDOUT])
                callback.on_rollout_end()
                if log_interval is not None and -(-self.num_timesteps // self.check_freq) % log_interval == 0:
                    self.dump_logs()
            if self._best is not None and len(holdout_rows) > 0:
                self.policy.load_state_dict(self._best[1])
            self._best = None
            callback.on_training_end()
        return self

    def _descend(self, batches: cloning.Batches, rows: np.ndarray, total_timesteps: int, callback: Any) -> bool:
        """Up to the next check. False if a callback stops training."""
        goes_on = True
        while goes_on and self.num_timesteps < total_timesteps:
            self.policy.set_training_mode(True)
            self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
            self._update_learning_rate(self.policy.optimizer)
            loss = batches.errors(np.random.choice(rows, self.batch_size)).mean()
            self.policy.optimizer.zero_grad()
            loss.backward()
            self.policy.optimizer.step()
            self.num_timesteps, self._n_updates = self.num_timesteps + 1, self._n_updates + 1
            self.logger.record_mean("train/loss", loss.item())
            goes_on = callback.on_step()
            if self.num_timesteps % self.check_freq == 0:
                break
        return goes_on

    @th.no_grad()
    def _check(self, batches: cloning.Batches, rows: np.ndarray) -> bool:
        """Judge the policy on these rows, and say whether it may still improve."""
        self.policy.set_training_mode(False)
        errors = th.cat([batches.errors(some) for some in np.array_split(rows, len(rows) // 512 + 1)]).mean(0)
        if isinstance(self.action_space, spaces.Box):
            self.policy.log_std.copy_((errors.sqrt().clamp(min=LEAST_NOISE) * batches.deviation).log())
        loss, (best, weights, n_stalled) = errors.mean().item(), self._best or (math.inf, {}, 0)
        self.logger.record("train/holdout_loss", loss)
        self._best = (loss, copy.deepcopy(self.policy.state_dict()), 0) if loss < best else (best, weights, n_stalled + 1)
        return self._best[2] < self.patience or self.holdout_ratio == 0

    def dump_logs(self) -> None:
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)

    def start(self, algorithm: type[Model], env: GymEnv | str, *, guarded: bool = True, **kwargs: Any) -> Model:
        """A new model of another algorithm, such as PPO, SAC or DAC, that acts as this clone does and goes on from there.

        Its actor is fitted to the clone on the demonstrations' observations, so the two need not have the same networks.

        :param guarded: It goes on acting as the clone until a trained actor has done better in real episodes.
        :param kwargs: Its constructor's arguments, ``policy`` among them.
        """
        expert = self._expert_data()
        assert self.env is not None
        seen = ObservationPipeline(self.env).to_policy
        chunks = np.array_split(np.arange(len(expert)), len(expert) // 512 + 1)
        ages = expert.ages
        actions = np.concatenate(
            [self.predict(seen(expert.observations, ages, rows), deterministic=True)[0] for rows in chunks]
        )
        if issubclass(algorithm, Imitating):
            kwargs.setdefault("demonstrations", self.demonstrations)
        model = safeguarded(algorithm)(kwargs.pop("policy", default_policy(self.observation_space)), env, **kwargs)
        with training_threads(model.policy):
            cloning.start_as(model, replace(expert, actions=actions))
        if guarded:
            cloning.guard(model, expert, kwargs.keys())
        return model

    def get_checkpoint_state(self) -> dict[str, Any]:
        best = self._best and (self._best[0], {name: weight.cpu() for name, weight in self._best[1].items()}, self._best[2])
        return {"expert": super().get_checkpoint_state(), "best": best}

    def set_checkpoint_state(self, state: dict[str, Any]) -> None:
        super().set_checkpoint_state(state["expert"])
        self._best = state["best"]

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_best"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []
