"""Residual reinforcement learning (Silver et al. 2018; Johannink et al. 2019), with SAC."""

import copy
import os
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import obs_as_tensor

from sb3_ext.common.arguments import arguments_for, require_between, require_integers
from sb3_ext.common.feedback import ControllerBank, make_controller, pickled
from sb3_ext.common.normalization import ObservationStatistics
from sb3_ext.common.saved_models import ModelPath, pickled_names, saved_class
from sb3_ext.common.schedules import ScheduleLike
from sb3_ext.common.spaces import refuse_shifted, stack
from sb3_ext.offpolicy.base import ExtOffPolicy
from sb3_ext.residual_sac.policies import ResidualCnnPolicy, ResidualMultiInputPolicy, ResidualPolicy
from sb3_ext.residual_sac.stateful import BaseActionBuffer, DictBaseActionBuffer, StatefulController
from sb3_ext.robotics.controllers import Controller, ControllerLike


class ResidualSAC(ExtOffPolicy, SAC):
    """The action is a base controller's plus a learned correction. The critics and the buffer see the whole action.

    Any argument not listed here is SAC's.

    :param base_policy: A function from a batch of raw observations to actions, its dotted path, an SB3 model, or the path
        of one, ending in ``.zip``. It is saved with this model. A controller with a ``reset`` method may have a state: each
        environment gets a copy, which is called with one observation.
    :param residual_scale: The largest correction, as a share of half the range of each action.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": ResidualPolicy,
        "CnnPolicy": ResidualCnnPolicy,
        "MultiInputPolicy": ResidualMultiInputPolicy,
    }
    _fixed_at_load: ClassVar[tuple[str, ...]] = ("policy_kwargs", "base_policy", "residual_scale")
    policy: ResidualPolicy

    def __init__(
        self,
        policy: str | type[ResidualPolicy],
        env: GymEnv | str | None,
        *,
        base_policy: ControllerLike = None,
        residual_scale: float = 0.5,
        ent_coef: str | float = "auto_0.1",
        learning_rate: ScheduleLike = 3e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 256,
        tau: float = 0.005,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        target_update_interval: int = 1,
        target_entropy: str | float = "auto",
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        use_sde_at_warmup: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        self.base_policy, self.residual_scale = base_policy, residual_scale
        # The controller as it is run, and one that ``load`` was given in its place.
        self._base: Any = None
        self._given_base: Any = None
        # For a base with a state: its copies, and their actions for the environments' present observations.
        self._bank: ControllerBank | None = None
        self._pending = np.zeros(0)
        self._statistics = ObservationStatistics(None)
        super().__init__(**arguments_for(SAC, locals()))

    def _check_settings(self) -> None:
        refuse_shifted(self, self.observation_space)
        require_between("residual_scale", self.residual_scale, 0, 2)
        if self.use_sde:
            raise ValueError("ResidualSAC does not support use_sde=True.")
        require_integers(self, 1, "batch_size", "buffer_size", "n_steps", "target_update_interval")
        for name in ("gamma", "tau"):
            require_between(name, getattr(self, name), 0, 1)

    def _setup_model(self) -> None:
        if self._given_base is not None:
            self.base_policy, self._given_base = self._given_base, None
        self._base = self._base or self._checked_base()
        if isinstance(self._base, StatefulController):
            self._choose_buffer()
        if self.env is not None:
            self._statistics = ObservationStatistics(self._vec_normalize_env)
        given = self.policy_kwargs
        vars(self)["policy_kwargs"] = given | {
            "base": self._base,
            "residual_scale": self.residual_scale,
            "statistics": self._statistics,
        }
        try:
            super()._setup_model()
        finally:
            vars(self)["policy_kwargs"] = given

    def _choose_buffer(self) -> None:
        own = DictBaseActionBuffer if isinstance(self.observation_space, spaces.Dict) else BaseActionBuffer
        if self.n_steps > 1 or self.replay_buffer_class not in (None, own):
            raise ValueError("A base_policy with a state needs n_steps=1, and no replay_buffer_class.")
        self.replay_buffer_class = own

    def _checked_base(self) -> Controller | StatefulController:
        if self.base_policy is None:
            raise ValueError("ResidualSAC needs a base_policy: a function, its dotted path, or a saved model's .zip file.")
        assert isinstance(self.action_space, spaces.Box)
        base: Any = Controller(self.base_policy, self.action_space.shape, "base_policy")
        base.function = make_controller(base.function, "base_policy")
        space = copy.deepcopy(self.observation_space)
        space.seed(0)
        if hasattr(base.function, "reset"):
            base = StatefulController(base.function, self.action_space.shape, space.sample())
        else:
            # An odd size, so that a function of one observation cannot pass by luck.
            base(stack([space.sample() for _ in range(13)]))
        # The controller is what gets saved. This stays only as a record of where it came from.
        source = self.base_policy
        self.base_policy = (
            os.fspath(source)
            if isinstance(source, os.PathLike)
            else source
            if isinstance(source, str | Mapping)
            else repr(source)
        )
        return base

    def _excluded_save_params(self) -> list[str]:
        if pickled(self._base) is not None:
            return super()._excluded_save_params()
        warnings.warn("base_policy cannot be pickled, so it is not saved. Give base_policy to load.", stacklevel=2)
        return [*super()._excluded_save_params(), "_base", "_bank"]

    @classmethod
    def load(cls, path: ModelPath, env: GymEnv | None = None, *args: Any, **kwargs: Any) -> Any:
        """As in SB3. A ``base_policy`` that could not be saved with the model must be given again."""
        if saved_class(path) == "ResidualSAC" and "_base" not in pickled_names(path):
            if "base_policy" not in kwargs:
                raise ValueError(f"The base controller of {path} could not be saved with it. Give base_policy to load.")
            kwargs["custom_objects"] = (kwargs.get("custom_objects") or {}) | {"_given_base": kwargs.pop("base_policy")}
        return super().load(path, env, *args, **kwargs)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._statistics = self.policy.actor.statistics = ObservationStatistics(self._vec_normalize_env)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        obs, actor = obs_as_tensor(self._last_obs, self.device), self.policy.actor  # type: ignore[arg-type]
        is_stateful = isinstance(self._base, StatefulController)
        if is_stateful and self._bank is None:
            self._bank = self._base.bank(n_envs)
            self._pending = self._bank(self._last_obs if self._vec_normalize_env is None else self._last_original_obs)
        flat_base = actor.scaled(self._pending) if is_stateful else actor.base_action(obs)
        base = flat_base.cpu().numpy().reshape(n_envs, *actor.base.shape)
        if self.num_timesteps < learning_starts and self._n_updates == 0:
            actions = self.policy.unscale_action(base), base
        elif is_stateful:
            scaled = self.policy.act_on(obs, flat_base, deterministic=False)
            scaled = scaled if action_noise is None else (scaled + action_noise()).clip(-1, 1)
            actions = self.policy.unscale_action(scaled), scaled
        else:
            actions = super()._sample_action(0, action_noise, n_envs)
        self.logger.record("rollout/correction", float(np.abs(actions[1] - base).mean()))
        return actions

    def _on_env_reset(self) -> None:
        self._bank = None

    def _store_transition(
        self, replay_buffer: Any, action: Any, new_obs: Any, reward: Any, dones: np.ndarray, infos: Any
    ) -> None:
        if self._bank is not None:
            finals = {
                index: self._bank.ask(index, self._statistics.unnormalize(infos[index]["terminal_observation"]))
                for index in np.flatnonzero(dones).tolist()
                if "terminal_observation" in infos[index]
            }
            self._bank.reset(dones)
            raw = new_obs if self._vec_normalize_env is None else self._vec_normalize_env.get_original_obs()
            base, self._pending = self._pending, self._bank(raw)
            next_base = np.stack([finals.get(index, own) for index, own in enumerate(self._pending)])
            scaled = (self.policy.actor.scaled(part).cpu().numpy() for part in (base, next_base))
            action = np.hstack([action.reshape(len(base), -1), *scaled])
        super()._store_transition(replay_buffer, action, new_obs, reward, dones, infos)

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        self.policy.actor.known = known = getattr(self.replay_buffer, "base_actions", [])
        try:
            super().train(gradient_steps, batch_size)
        finally:
            known.clear()
