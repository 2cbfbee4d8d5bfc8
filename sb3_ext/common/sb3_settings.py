"""What SB3's own algorithms, and those of sb3-contrib, derive from their settings. Ours inherit that state."""

import math
from typing import Any

import torch as th
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.noise import VectorizedActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule

from sb3_ext.common.arguments import initial_ent_coef
from sb3_ext.common.border import Border
from sb3_ext.common.overrides import Adjustable
from sb3_ext.common.saved_models import ModelPath
from sb3_ext.common.schedules import make_schedule
from sb3_ext.common.spaces import parts
from sb3_ext.common.stopping import is_learning, learning

EPSILON_SETTINGS = {"exploration_initial_eps", "exploration_final_eps", "exploration_fraction"}


def _refuse_while_learning(model: Adjustable, name: str) -> None:
    if is_learning(model):
        raise ValueError(f"{name} cannot change while the buffer is being filled. Set it between calls of learn.")


class AdjustableOnPolicy(Adjustable, OnPolicyAlgorithm):
    """The rollout buffer and the clip ranges follow the settings."""

    _only_at_load = ("rollout_buffer_class", "rollout_buffer_kwargs")

    def learn(self, *args: Any, **kwargs: Any) -> Any:
        with learning(self):
            return super().learn(*args, **kwargs)

    def collect_rollouts(self, env: Any, *args: Any, **kwargs: Any) -> bool:
        return super().collect_rollouts(Border(env, self._last_obs), *args, **kwargs)

    def _apply_overrides(self, previous: dict[str, Any]) -> None:
        buffer: Any = self.rollout_buffer
        # PPO calls these two, so they cannot stay numbers.
        for name in previous.keys() & {"clip_range", "clip_range_vf"}:
            if hasattr(self, "clip_range_vf") and getattr(self, name) is not None:
                setattr(self, name, FloatSchedule(make_schedule(getattr(self, name), name)))
        if "n_steps" in previous and buffer.buffer_size != self.n_steps:
            _refuse_while_learning(self, "n_steps")
            buffer.buffer_size = self.n_steps
            if hasattr(buffer, "hidden_state_shape"):
                buffer.hidden_state_shape = (self.n_steps, *buffer.hidden_state_shape[1:])
            buffer.reset()
        buffer.gamma, buffer.gae_lambda = self.gamma, self.gae_lambda
        super()._apply_overrides(previous)


class AdjustableOffPolicy(Adjustable, OffPolicyAlgorithm):
    """The replay buffer, the action noise, epsilon and SAC's entropy coefficient follow the settings."""

    _only_at_load = ("replay_buffer_class", "replay_buffer_kwargs", "optimize_memory_usage")
    # Whether epsilon stays at its final value, and whether the user has asked for it to fall again.
    _holds_epsilon = _explores_anew = False

    @classmethod
    def _fixed_settings(cls) -> set[str]:
        return super()._fixed_settings() | ({"n_steps"} & cls._settings())

    @classmethod
    def _applied_after_build(cls) -> set[str]:
        return {"ent_coef", "target_entropy"} if "target_entropy" in cls._settings() else set()

    def _setup_model(self) -> None:
        if self.replay_buffer_class is NStepReplayBuffer and self.n_steps > 1:
            vars(self)["replay_buffer_kwargs"] = {"n_steps": self.n_steps, "gamma": self.gamma} | self.replay_buffer_kwargs
        super()._setup_model()
        if self._holds_epsilon:
            self._set_epsilon_schedule()

    def _apply_overrides(self, previous: dict[str, Any]) -> None:
        self._convert_train_freq()
        if "buffer_size" in previous:
            self._resize_replay_buffer()
        if "gamma" in previous:
            self._share_gamma_with_buffer()
        if "action_noise" in previous:
            self._fit_action_noise()
        if previous.keys() & EPSILON_SETTINGS:
            fraction = vars(self)["exploration_fraction"]
            if "exploration_initial_eps" in previous or previous.get("exploration_fraction", fraction) != fraction:
                self._holds_epsilon, self._explores_anew = False, True
            self._set_epsilon_schedule()
        if "ent_coef" in previous and "target_entropy" in self._settings():
            self._override_ent_coef(previous["ent_coef"])
        if "target_entropy" in previous:
            self._override_target_entropy()
        super()._apply_overrides(previous)

    def _resize_replay_buffer(self) -> None:
        assert self.replay_buffer is not None
        if self.env is None or self.replay_buffer.buffer_size == max(self.buffer_size // self.n_envs, 1):
            return
        if self.replay_buffer.size() > 0:
            raise ValueError("buffer_size cannot change once the buffer holds data. Save the model, and pass it to load.")
        _refuse_while_learning(self, "buffer_size")
        self._renew_replay_buffer()  # type: ignore[attr-defined]

    def _share_gamma_with_buffer(self) -> None:
        """A buffer of n-step returns has a discount of its own."""
        if "gamma" in self.replay_buffer_kwargs:
            self.replay_buffer.gamma = self.replay_buffer_kwargs["gamma"] = self.gamma  # type: ignore[union-attr]

    def load_replay_buffer(self, path: ModelPath, truncate_last_traj: bool = True) -> None:
        super().load_replay_buffer(path, truncate_last_traj)
        if self.replay_buffer_kwargs.get("gamma") == self.gamma:
            self._share_gamma_with_buffer()

    def _fit_action_noise(self) -> None:
        """One source of noise for each environment, however many the model had before."""
        noise = self.action_noise
        if isinstance(noise, VectorizedActionNoise) and noise.n_envs != self.n_envs:
            noise = noise.base_noise
        if noise is not None and self.n_envs > 1 and not isinstance(noise, VectorizedActionNoise):
            noise = VectorizedActionNoise(noise, self.n_envs)
        vars(self)["action_noise"] = noise

    def _check_normalizer(self) -> None:
        """SB3 fills the buffer with what ``VecNormalize`` was given, and so with nothing that a later wrapper did."""
        if self._vec_normalize_env is not None:
            spaces = self._vec_normalize_env.observation_space, self.observation_space
            inner, outer = ([part.shape for part in parts(space).values()] for space in spaces)
            if inner != outer:
                raise ValueError(
                    "An off-policy algorithm cannot use VecNormalize (normalize) beneath frame stacking (frame_stack) or "
                    "VecTransposeImage. Put VecNormalize outermost, or leave it out."
                )

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        self._check_normalizer()
        self._fit_action_noise()
        result = super()._setup_learn(*args, **kwargs)
        self._explores_anew = False
        return result

    def _on_schedules_start(self) -> None:
        """A trained model explores no more than it did at its end, just as it repeats no warm-up."""
        if "exploration_final_eps" in vars(self):
            held, self._holds_epsilon = self._holds_epsilon, self._n_updates > 0 and not self._explores_anew
            schedule, initial = vars(self).get("exploration_schedule"), vars(self)["exploration_initial_eps"]
            # Any other schedule is the user's own.
            is_sb3s = isinstance(schedule, LinearSchedule) and (held or schedule.start == initial)
            if is_sb3s and (held or self._n_updates > 0):
                self._set_epsilon_schedule()
                self.exploration_rate = self.exploration_schedule(1.0)

    def _epsilon_schedule(self) -> LinearSchedule:
        initial, final, fraction = (vars(self)[f"exploration_{name}"] for name in ("initial_eps", "final_eps", "fraction"))
        return LinearSchedule(final if self._holds_epsilon else initial, final, fraction)

    def _set_epsilon_schedule(self) -> None:
        if "exploration_schedule" in vars(self):
            self.exploration_schedule: Any = self._epsilon_schedule()

    def _override_ent_coef(self, previous: str | float) -> None:
        """A plain "auto" learns on from the present value. Any other new setting names the value to go on from."""
        model: Any = self
        if model.ent_coef == previous:
            return
        value = initial_ent_coef(model.ent_coef)
        if not str(model.ent_coef).startswith("auto"):
            model.log_ent_coef = model.ent_coef_optimizer = None
            model.ent_coef_tensor = th.tensor(value, device=self.device)
        elif model.ent_coef != "auto" or model.ent_coef_optimizer is None:
            start = (float(previous) or value) if model.ent_coef == "auto" else value
            model.log_ent_coef = th.full((1,), math.log(start), device=self.device, requires_grad=True)
            model.ent_coef_optimizer = th.optim.Adam([model.log_ent_coef], self.lr_schedule(1))
            # It would be pickled with its device.
            vars(self).pop("ent_coef_tensor", None)

    def _override_target_entropy(self) -> None:
        given = vars(self)["target_entropy"]
        vars(self)["target_entropy"] = float(-math.prod(self.action_space.shape or ()) if given == "auto" else given)
