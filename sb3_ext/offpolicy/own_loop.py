"""Training with no environment: the user's own program asks for each action, and reports what came of it."""

import time
from collections import deque
from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from sb3_ext.common.spaces import Batch, SpacesOnly, conform, default_policy, parts, require_within, take
from sb3_ext.common.threads import training_threads
from sb3_ext.offpolicy.base import ExtOffPolicy

SelfOwnLoop = TypeVar("SelfOwnLoop", bound="OwnLoop")

# Logs are written at the end of each episode, and this often within one, since a plant may run for good.
LOG_FREQ = 1000
_FLAG, _NUMBER = spaces.Discrete(2), spaces.Box(-np.inf, np.inf, ())


class OwnLoop(ExtOffPolicy):
    """``act`` and ``observe`` take turns. All arrays are in the plant's own units."""

    # The observation of the ``act`` that awaits its ``observe``.
    _acted_on: Batch = None
    # Whether that step may be given up: after a load, or after ``observe`` refused it.
    _may_skip = True
    _loop_is_ready = False
    # The return and length of the episode so far, and the steps and episodes since the last update.
    _episode: tuple[float, int] = (0.0, 0)
    _since_update: tuple[int, int] = (0, 0)

    @classmethod
    def from_spaces(
        cls: type[SelfOwnLoop], observation_space: spaces.Space, action_space: spaces.Space, **kwargs: Any
    ) -> SelfOwnLoop:
        """A model with no environment, for ``learn_offline``, ``act`` and ``observe``. ``kwargs`` are the constructor's."""
        for name, space in (("observation_space", observation_space), ("action_space", action_space)):
            if not isinstance(space, spaces.Space):
                raise ValueError(f"{name} must be a Gymnasium space, such as Box(low, high), got {space!r}")
        policy = kwargs.pop("policy", default_policy(observation_space))
        model = cls(policy, SpacesOnly(observation_space, action_space), **kwargs)
        model.env = None
        return model

    def _prepare_buffer(self) -> None:
        """A model that was loaded without an environment has only a stand-in for its buffer."""
        assert self.replay_buffer is not None
        if self._expects_normalized_obs and self.env is None:
            raise ValueError("This model was trained under VecNormalize, so it needs its environment to learn on.")
        if self.env is None and self.replay_buffer.size() == 0:
            self.n_envs = 1
            self._renew_replay_buffer()

    def _start_loop(self) -> None:
        self._prepare_buffer()
        assert self.replay_buffer is not None
        if self.replay_buffer.n_envs != 1 or self._vec_normalize_env is not None:
            raise ValueError("act and observe serve one plant, in its own units. Load the model without its environments.")
        self.n_envs = 1
        self._fit_action_noise()
        if not self._custom_logger:
            self._logger = self._new_logger(type(self).__name__)
        if self.ep_info_buffer is None:
            self.ep_info_buffer, self.ep_success_buffer = (deque(maxlen=self._stats_window_size) for _ in range(2))
        self.start_time, self._num_timesteps_at_start, self._loop_is_ready = time.time_ns(), self.num_timesteps, True
        if self._acted_on is None and self._episode[1] == 0:
            self._on_env_reset()

    def act(self, obs: Batch, deterministic: bool = False) -> np.ndarray:
        """The action to try next. Call ``observe`` once it has been applied. ``predict`` acts without learning."""
        if self._acted_on is not None and not self._may_skip:
            raise ValueError("act was called twice in a row. Call observe with what came of the last action.")
        obs = conform("obs", obs, self.observation_space)
        if not self._loop_is_ready:
            self._start_loop()
        self._last_obs = take(obs, None)
        try:
            with training_threads(self.policy):
                if deterministic and self._n_updates > 0:
                    action = self.predict(obs, deterministic=True)[0]
                else:
                    action = self._sample_action(self.learning_starts, self.action_noise)[0][0]
        finally:
            # A later ``learn`` must reset its environment.
            self._last_obs = None
        self._acted_on, self._may_skip = obs, False
        space: Any = self.action_space
        return np.clip(action, space.low, space.high).astype(space.dtype)

    def observe(
        self, obs: Batch, action: np.ndarray, reward: float, next_obs: Batch, terminated: bool, truncated: bool
    ) -> None:
        """Store the step that the last ``act`` began, and train if that is due. A step that is refused stores nothing.

        :param action: The one that was applied, which may differ from the one that ``act`` gave.
        """
        if self._acted_on is None:
            raise ValueError("observe was called without an act before it. For steps from elsewhere, use learn_offline.")
        self._may_skip = True
        obs, next_obs = conform("obs", obs, self.observation_space), conform("next_obs", next_obs, self.observation_space)
        action, reward = conform("action", action, self.action_space), float(conform("reward", reward, _NUMBER))
        require_within("action", action[None], self.action_space)
        terminated, truncated = (
            bool(conform(n, flag, _FLAG)) for n, flag in (("terminated", terminated), ("truncated", truncated))
        )
        if not all(np.array_equal(part, parts(self._acted_on)[key]) for key, part in parts(obs).items()):
            raise ValueError("obs is not the observation that act was last given. Check the order of the arguments.")
        if not self._loop_is_ready:
            self._start_loop()

        assert self.replay_buffer is not None
        done, scaled = terminated or truncated, self.policy.scale_action(action).clip(-1, 1)
        info = {"TimeLimit.truncated": truncated and not terminated}
        self._acted_on, self._last_obs = None, take(obs, None)
        self.num_timesteps += 1
        self._store_transition(
            self.replay_buffer, scaled[None], take(next_obs, None), np.array([reward]), np.array([done]), [info]
        )
        self._last_obs = None
        # The length of the run is unknown, so schedules stay where they are.
        self._total_timesteps = max(self._total_timesteps, self.num_timesteps)
        self._train_if_due(done)
        self._count_step(reward, done)

    def _train_if_due(self, done: bool) -> None:
        assert isinstance(self.train_freq, TrainFreq)
        n_steps, n_episodes = self._since_update = self._since_update[0] + 1, self._since_update[1] + done
        if (n_steps if self.train_freq.unit == TrainFrequencyUnit.STEP else n_episodes) >= self.train_freq.frequency:
            self._since_update = (0, 0)
            if (gradient_steps := self._updates_due(n_steps)) > 0 and self._ready_to_train():
                with training_threads(self.policy):
                    self.train(gradient_steps, self.batch_size)

    def _count_step(self, reward: float, done: bool) -> None:
        total, n_steps = self._episode = self._episode[0] + reward, self._episode[1] + 1
        if done:
            assert self.ep_info_buffer is not None
            self.ep_info_buffer.append({"r": total, "l": n_steps})
            self._episode, self._episode_num = (0.0, 0), self._episode_num + 1
            if self.action_noise is not None:
                self.action_noise.reset()
        if done or n_steps % LOG_FREQ == 0:
            self.dump_logs()

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        if self.env is None:
            raise ValueError("learn needs an environment: call set_env. Without one, use learn_offline, or act and observe.")
        self._acted_on, self._loop_is_ready, self._episode = None, False, (0.0, 0)
        return super()._setup_learn(*args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_may_skip", "_loop_is_ready"]
