"""What a user does with a model-based algorithm: logs, their own loop, forecasts and files."""

import time
import warnings
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import HumanOutputFormat
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, TrainFreq
from stable_baselines3.common.vec_env import DummyVecEnv
from tqdm.auto import tqdm

from sb3_ext.common.arguments import require_count, resolve_function
from sb3_ext.common.feedback import try_controller
from sb3_ext.common.patching import shadowed
from sb3_ext.common.replay import close_episodes
from sb3_ext.common.saved_models import ModelPath, pickled_names
from sb3_ext.common.spaces import Batch, SpacesOnly, conform, default_policy, take
from sb3_ext.common.threads import training_threads
from sb3_ext.demonstrations.loading import DemonstrationsLike
from sb3_ext.plants import diagnostics, gate, logs, own_loop, questions, saved_steps
from sb3_ext.plants.forecast import Forecaster, ReturnEstimate, Simulation
from sb3_ext.plants.learning import PARTS, ModelLearner
from sb3_ext.plants.saved_functions import FUNCTIONS, Missing, find_missing, find_unsavable

SelfModel = TypeVar("SelfModel", bound="ModelBased")

# The tables that a run prints at ``verbose=1``, and the offline updates between lines of the log.
N_TABLES, OFFLINE_LOG_FREQ = 5, 500
# A policy has not learned its limits in fewer updates than this.
UPDATES_TO_KEEP_LIMITS = 200


class ModelBased(ModelLearner):
    """A subclass gives ``train``, ``_train_offline`` and ``_propose``."""

    # Whether ``save`` adds the real steps, and whether the user's loop has begun since the model was last used otherwise.
    _saves_steps = _loop_is_ready = False
    # The step before which no further table is printed, and the steps between two.
    _next_table = _table_interval = 0

    @classmethod
    def from_spaces(
        cls: type[SelfModel], observation_space: spaces.Space, action_space: spaces.Space, **kwargs: Any
    ) -> SelfModel:
        """A model with no environment, for ``learn_offline``, ``act`` and ``observe``. ``kwargs`` are the constructor's."""
        for name, space in (("observation_space", observation_space), ("action_space", action_space)):
            if not isinstance(space, spaces.Space):
                raise ValueError(f"{name} must be a Gymnasium space, such as Box(low, high), got {space!r}")
        policy = kwargs.pop("policy", default_policy(observation_space))
        model = cls(policy, SpacesOnly(observation_space, action_space), **kwargs)  # type: ignore[call-arg]
        model.env = model._known_task = None
        return model

    def _setup_model(self) -> None:
        super()._setup_model()
        self._buffer_files = set[Path]()
        for name, state in vars(self).pop("_saved_parts", [{}])[0].items():
            getattr(self, name).load_state_dict(state)
        if (steps := vars(self).pop("_saved_steps", None)) is not None and len(steps[0]["rewards"]) > 0:
            self._use_steps(steps[0], self.n_envs)
        # A model that is loaded only to be exported needs none of the user's functions.
        if self.env is not None:
            self._try_functions()

    def _try_functions(self) -> None:
        for name in FUNCTIONS:
            if isinstance(source := getattr(self, name, None), Missing):
                source()
            elif source is not None:
                (try_controller if name.endswith("policy") else resolve_function)(source, name)
        self._task()

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3, but a model that has learned on several environments may go on to one, with its steps."""
        env = self._wrap_env(env, self.verbose)
        if env.num_envs == 1 < self.n_envs:
            self._use_steps(saved_steps.export_steps(self._buffer()), 1)
            self.n_envs = 1
        super().set_env(env, force_reset)
        self._known_task = None

    def learn(
        self: SelfModel,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfModel:
        """As in SAC, but logging after every episode. Only five of those tables are printed, unless ``verbose`` is 2."""
        if self.env is None:
            raise ValueError("learn needs an environment: call set_env. Without one, use learn_offline, or act and observe.")
        self._try_functions()
        self._loop, self._loop_is_ready = own_loop.OwnLoop(), False
        self._next_table, self._table_interval = 0, total_timesteps // N_TABLES * (log_interval == 1 and self.verbose < 2)
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        result = super()._setup_learn(*args, **kwargs)
        start = "with the first steps" if self._is_trained() else f"after {self.learning_starts} steps"
        self.logger.info(diagnostics.overview(self._task(), self.model_type, self._watch() is not None, start))
        return result

    def dump_logs(self) -> None:
        """As in SB3."""
        outputs = self.logger.output_formats
        if self.num_timesteps < self._next_table:
            outputs = [output for output in outputs if not isinstance(output, HumanOutputFormat)]
        else:
            self._next_table = self.num_timesteps + self._table_interval
        with shadowed(self.logger, output_formats=outputs):
            super().dump_logs()

    def predict(
        self,
        observation: Batch,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3, through the shield if there are limits. ``policy.predict`` acts without it, as an exported file does."""
        state, episode_start = self._carried(state, episode_start)
        if (watch := self._watch()) is None:
            return self.policy.predict(observation, state, episode_start, deterministic)
        return gate.predict(self._task(), watch, observation, state, episode_start, deterministic)

    def _carried(self, state: Any, episode_start: np.ndarray | None) -> tuple[Any, np.ndarray | None]:
        """A history that has appeared in mid-run must not end a run that knows nothing of it."""
        if not self._history_is_new:
            return state, episode_start
        if state is not None and state[0].shape[-1] != self.policy.initial_state(1)[0].shape[-1]:
            state = None
        if state is not None or np.all(episode_start):
            return state, episode_start
        warnings.warn("The agent has taken a history. Without its state, predict acts as if an episode began.", stacklevel=3)
        return None, np.ones(1, bool)

    def _flat(self, obs: Batch) -> th.Tensor:
        return self.policy.layout.flatten(take(obs, None), self.device)

    def start_state(self, obs: Batch, action: np.ndarray) -> tuple[np.ndarray, ...] | None:
        """The ``state`` of a plant at rest under this action, with which ``predict`` takes it over without a bump.

        The exported file takes its first element. It is None for a policy without a history, which needs no state.
        """
        self._follow_normalizer()
        flat = self._flat(conform("obs", obs, self.observation_space))
        state = self.policy.state_at_rest(flat, questions.checked_actions(self.policy, [action], "action"))
        return tuple(part.cpu().numpy() for part in state) or None

    def check_export(self) -> None:
        """``export_onnx`` calls this. The file has no shield, so its policy must have learned the limits."""
        if self._has_limits() and (n_updates := self._n_updates - self._keeper.n_updates_before) < UPDATES_TO_KEEP_LIMITS:
            warnings.warn(
                f"The policy has had only {n_updates} updates under its present limits, and the exported file has no shield, "
                "so it may well break them. Train on first, for instance with learn_offline().",
                stacklevel=3,
            )

    # Logs

    def _buffer(self) -> Any:
        return self.replay_buffer

    def _prepare_buffer(self) -> Any:
        """A model that was loaded without an environment has only a stand-in for its buffer."""
        if self._expects_normalized_obs and self.env is None:
            raise ValueError("This model was trained under VecNormalize, so it needs its environment to learn on.")
        self._try_functions()
        if self.env is None and self._buffer().size() == 0:
            self.n_envs = 1
            self._renew_replay_buffer()
        return self.replay_buffer

    @abstractmethod
    def _train_offline(self, gradient_steps: int, at_once: int) -> Iterator[int]:
        """Learn from the steps that are held. It yields the number of updates after each round of about ``at_once``."""

    def learn_offline(
        self: SelfModel,
        data: DemonstrationsLike = None,
        gradient_steps: int = 10_000,
        tb_log_name: str | None = None,
        progress_bar: bool = False,
        *,
        callback: MaybeCallback = None,
    ) -> SelfModel:
        """Learn from logs alone. ``learn`` goes on from there. A call that is interrupted keeps what it has learned.

        :param data: Anything that ``load_demonstrations`` takes, with actions, and with rewards unless there is a
            ``reward_fn``. Those of its steps that are new are added to the replay buffer. With None, it trains on the buffer.
        :param gradient_steps: Updates of the policy. At 0, a new policy is a clone of the logged behaviour.
        :param callback: SB3's callbacks, for which each update counts as a step.
        """
        require_count("gradient_steps", gradient_steps, 0)
        self._prepare_buffer()
        if data is not None:
            logs.add_logs(self, self._task(), data)
        elif self._buffer().size() < 2:
            raise ValueError("The model holds no steps. Give data, or load a model that was saved with_steps.")
        if self._has_limits() and (complaint := diagnostics.limit_complaint(self._task(), self._replay().read()[0].steps)):
            raise ValueError(complaint)
        if not self._custom_logger:
            self._logger = self._new_logger(tb_log_name or f"{type(self).__name__}_offline")
        self._loop_is_ready = self._refilling = False
        at_once, callback = 10 if callback is None else 1, self._offline_callback(callback)
        callback.on_training_start(locals(), globals())
        with training_threads(self.policy), tqdm(total=gradient_steps, disable=not progress_bar) as bar:
            n_done = 0
            for n_updates in self._train_offline(gradient_steps, at_once):
                n_done += n_updates
                bar.update(n_updates)
                is_stopped = n_updates > 0 and not callback.on_step()
                if n_done % OFFLINE_LOG_FREQ == 0 or n_done == gradient_steps or is_stopped:
                    self.logger.dump(self._n_updates)
                if is_stopped:
                    break
        callback.on_training_end()
        return self

    def _offline_callback(self, callback: MaybeCallback) -> Any:
        """Some callbacks ask for the training environment, if only for its kind."""
        with shadowed(self, env=self.env or DummyVecEnv([lambda: SpacesOnly(self.observation_space, self.action_space)])):
            return BaseAlgorithm._init_callback(self, callback)

    # The user's own loop

    def _start_loop(self) -> None:
        if self._vec_normalize_env is not None or (self.env is not None and self.n_envs > 1):
            raise ValueError("act and observe serve one plant, in its own units. Load the model without its environments.")
        if self._prepare_buffer().n_envs > 1:
            self._use_steps(saved_steps.export_steps(self._buffer()), 1)
        self.n_envs = 1
        self._fit_action_noise()
        if not self._custom_logger:
            self._logger = self._new_logger(type(self).__name__)
        if self.ep_info_buffer is None:
            self.ep_info_buffer, self.ep_success_buffer = (deque(maxlen=self._stats_window_size) for _ in range(2))
        self.start_time, self._num_timesteps_at_start, self._loop_is_ready = time.time_ns(), self.num_timesteps, True
        self._next_table = self._table_interval = 0

    def act(self, obs: Batch, deterministic: bool = False, *, last_action: np.ndarray | None = None) -> np.ndarray:
        """The action to try next. Call ``observe`` once it has been applied. ``predict`` acts without learning.

        :param obs: If it is not finite, the last action is held, unless that would break a limit.
        :param last_action: The one that the plant is at rest under, to take it over from another controller without a bump.
        """
        self._loop.check_turn()
        obs = conform("obs", obs, self.observation_space, finite=False)
        if deterministic and not self._is_trained() and self.warmup_policy is None:
            raise ValueError("The policy is untrained, so any action is random. Call learn_offline, or give a warmup_policy.")
        if not self._loop_is_ready:
            self._start_loop()
        if last_action is not None:
            last = questions.checked_actions(self.policy, [last_action], "last_action")
            self._gate.take_over(self._task(), self._flat(obs), last, (watch := self._watch()) and watch.backup_policy)
        with training_threads(self.policy):
            [action] = self.policy.to_actions(self._decide(take(obs, None), self.action_noise, deterministic))
        self._loop.acted_on, self._loop.may_skip = obs, False
        return action

    def skip_step(self) -> None:
        """Give up the step that the last ``act`` began, as when the plant could not be reached."""
        self._loop.acted_on = None
        close_episodes(self._buffer())

    def observe(
        self, obs: Batch, action: np.ndarray, reward: float, next_obs: Batch, terminated: bool, truncated: bool
    ) -> None:
        """Store the step that the last ``act`` began, and train if that is due. A step that is refused stores nothing.

        :param action: The one that was applied, which may differ from the one that ``act`` gave.
        """
        given = own_loop.Outcome(obs, action, reward, next_obs, terminated, truncated)
        step = self._loop.accept(given, self.observation_space, self.action_space)
        if not self._loop_is_ready:
            self._start_loop()
        done, applied, buffer = step.terminated or step.truncated, self.policy.to_vectors(step.action[None]), self._buffer()
        if self._gate.state is None:
            self._gate.see(self.policy, self._flat(step.obs))
        if not (own_loop.is_read(step.obs) and own_loop.is_read(step.next_obs)):
            self._reviewer.complain(
                missing="A reading is NaN or infinite. The last action is held, and nothing is learned from it."
            )
            self._gate.commit(self.policy, applied, self._flat(step.next_obs), np.array([done]))
            return self.skip_step()
        if buffer.size() > 0 and not own_loop.same_observation(step.obs, take(buffer.next_observations, (buffer.pos - 1, 0))):
            # The plant has gone on while nobody was watching.
            close_episodes(buffer)
        info = {"TimeLimit.truncated": step.truncated and not step.terminated}
        self._loop.acted_on, self._last_obs, self.num_timesteps = None, take(step.obs, None), self.num_timesteps + 1
        try:
            outcome = take(step.next_obs, None), np.array([step.reward]), np.array([done]), [info]
            self._store_transition(buffer, self.policy.to_stored(applied), *outcome)
        finally:
            # A later ``learn`` must reset its environment.
            self._last_obs = None
        # The length of the run is unknown, so schedules stay where they are.
        self._total_timesteps = max(self._total_timesteps, self.num_timesteps)
        assert isinstance(self.train_freq, TrainFreq) and self.ep_info_buffer is not None
        n_steps = self._loop.steps_due(done, self.train_freq)
        if n_steps > 0 and (gradient_steps := self._updates_due(n_steps)) > 0 and self._ready_to_train():
            with training_threads(self.policy):
                self.train(gradient_steps, self.batch_size)
        if (episode := self._loop.count_reward(step.reward, done)) is not None:
            self.ep_info_buffer.append(episode)
            self._episode_num += 1
            if self.action_noise is not None:
                self.action_noise.reset()
        if self._loop.episode_length % own_loop.LOG_FREQ == 0:
            self.dump_logs()

    # Forecasts

    def _forecaster(self, seed: int) -> Forecaster:
        if self.world_model.n_fits == 0:
            raise ValueError("The world model has never been fitted. Call learn or learn_offline first.")
        self._record.renew(self._task(), self._steps)
        return Forecaster(self._task(), self._record, seed)

    def simulate(
        self,
        obs: Batch,
        actions: np.ndarray,
        n_particles: int = 200,
        seed: int = 0,
        *,
        exogenous: np.ndarray | Mapping[int | str, np.ndarray] | None = None,
        past: tuple[Batch, np.ndarray] | None = None,
    ) -> Simulation:
        """What may follow from one raw observation under a sequence of actions. Quantiles over the particles give bands.

        :param actions: (steps, ...), in the environment's units.
        :param seed: It alone decides the particles, so two sequences of actions meet the same disturbances.
        :param exogenous: What the exogenous columns will show after each action: (steps, columns) in the order in which they
            were declared, or a dict of some of them.
        :param past: The observations before ``obs`` and the actions taken in them, the oldest first.
        """
        with training_threads(self.policy):
            return questions.simulate(self._forecaster(seed), obs, actions, n_particles, exogenous, past)

    def estimate_return(
        self,
        policy: Any,
        start_observations: Batch,
        n_steps: int,
        n_particles: int = 100,
        beta: float = 2.0,
        gamma: float = 1.0,
        seed: int = 0,
    ) -> ReturnEstimate:
        """A low, a mean and a high value for a policy's mean return. They know of no danger that the data never showed.

        :param policy: A controller ``f(obs) -> action`` for one environment, which may have a state and a ``reset``, or
            anything with SB3's ``predict``, which is asked for deterministic actions. Only copies of it are stepped.
        :param start_observations: One raw observation with which an episode starts, or a batch of them.
        :param beta: How many epistemic deviations the model may be wrong by, on every step.
        :param gamma: The return is not discounted unless this is below 1.
        """
        with training_threads(self.policy):
            return questions.estimate_return(
                self._forecaster(seed), policy, start_observations, n_steps, n_particles, beta, gamma
            )

    # Files

    def save(
        self,
        path: ModelPath,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
        *,
        with_steps: bool | None = None,
    ) -> None:
        """As in SB3, but an existing file is replaced only once the new one is whole.

        :param with_steps: Put the real steps into the same file, so that ``load`` brings both back. True holds for later
            saves, also after a load. False holds for this file alone.
        """
        self._saves_steps |= bool(with_steps)
        with_steps, saved = self._saves_steps if with_steps is None else with_steps, dict[str, Any]()
        if self._is_trained() and (self.backup_policy is not None or not self._has_limits()) and callable(self.warmup_policy):
            # It has done its part, and whoever loads the model need not have its code.
            saved["warmup_policy"] = None
        saved |= find_unsavable({name: getattr(self, name, None) for name in FUNCTIONS if name not in saved})
        if self._steps is not None and self.world_model.n_fits > 0:
            with training_threads(self.policy):
                self._record.renew(self._task(), self._steps)
        # In lists, since SB3 would also write the entries of a dict as text.
        saved["_saved_parts"] = [{name: getattr(self, name).state_dict() for name in PARTS}]
        saved["_saved_steps"] = [saved_steps.export_steps(self._buffer())] if with_steps else None
        with shadowed(self, _saves_steps=with_steps, **saved):
            super().save(path, exclude, include)

    @classmethod
    def load(
        cls: type[SelfModel],
        path: ModelPath,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> SelfModel:
        """As in SB3. A function or a controller that cannot be restored must be given again, except for export."""
        given = {name: kwargs[name] for name in pickled_names(path) & set(FUNCTIONS) & kwargs.keys()} | (custom_objects or {})
        model = super().load(path, env, device, find_missing(path, given) | given, print_system_info, force_reset, **kwargs)
        for name in FUNCTIONS:
            if isinstance(getattr(model, name, None), Missing):
                warnings.warn(str(getattr(model, name)), stacklevel=2)
        return model

    def _use_steps(self, steps: dict[str, Any], n_envs: int) -> None:
        self.replay_buffer = saved_steps.buffer_with(steps, self._buffer(), self.buffer_size, self._ledger, n_envs)

    def load_replay_buffer(self, path: ModelPath, truncate_last_traj: bool = True) -> None:
        """As in SB3, but steps from other spaces are refused, and the model keeps its own ``buffer_size``."""
        own = self._buffer()
        super().load_replay_buffer(path, truncate_last_traj)
        loaded, self.replay_buffer = self._buffer(), own
        saved_steps.refuse_foreign(loaded, own)
        before = self._ledger.state_dict()
        self._ledger.count(loaded)
        try:
            self._use_steps(saved_steps.export_steps(loaded), self.n_envs)
        except ValueError:
            self._ledger.load_state_dict(before)
            raise
        self._steps, self._loop_is_ready = None, False
        self._buffer_files |= saved_steps.files_of(path)

    def save_replay_buffer(self, path: ModelPath) -> None:
        """As in SB3, but atomic. A model that was loaded without its steps does not write over a file that it never read."""
        saved_steps.refuse_overwrite(saved_steps.files_of(path) - self._buffer_files, self._buffer(), self._ledger.n_seen)
        super().save_replay_buffer(path)
        self._buffer_files |= saved_steps.files_of(path)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_loop_is_ready", "_buffer_files", "_next_table", "_table_interval"]
