"""The Zoo's experiment manager, made resumable and strict about its input."""

import contextlib
import functools
import glob
import inspect
import os
import shutil
import tempfile
from collections import OrderedDict
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
from rl_zoo3.exp_manager import ExperimentManager, get_latest_run_id
from rl_zoo3.utils import ALGOS
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import CheckpointCallback, ConvertCallback
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_ext._registry import ALGORITHMS
from sb3_ext.checkpoint import ResumableCallback, warm_start
from sb3_ext.checkpoint.warm_starting import fixed_at_load, saved_beside
from sb3_ext.common.patching import shadowed
from sb3_ext.common.run_summary import write_summary
from sb3_ext.common.safeguards import safeguarded
from sb3_ext.common.saved_models import saved_class
from sb3_ext.common.schedules import make_schedule
from sb3_ext.common.threads import training_threads
from sb3_ext.zoo import evaluation, spaces, stock_extras
from sb3_ext.zoo.hyperparams import checked, locate, read_entry
from sb3_ext.zoo.names import is_ours
from sb3_ext.zoo.saved_runs import params_folder_of, saved_settings
from sb3_ext.zoo.tracking import tracked_run_id

# Without --save-freq, a run is saved after each tenth of its steps, and at least this often.
DEFAULT_SAVE_SECONDS = 300
MIN_DEFAULT_SAVE_FREQ = 100
# Python's fork server puts a socket in the temporary folder, and a socket's path holds about 100 bytes.
MAX_SOCKET_FOLDER = 70


class ResumableManager(ExperimentManager):
    """Runs our algorithms under any Zoo command, and stock ones under ``sb3-ext train``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        self._arguments = deepcopy(arguments)
        super().__init__(*args, **kwargs)
        if arguments.get("config") is None and is_ours(self.algo):
            self.config = str(ALGORITHMS[self.algo].hyperparams)
        self.config = locate(self.config)
        if self.vec_env_class is SubprocVecEnv and len(os.fsencode(tempfile.gettempdir())) > MAX_SOCKET_FOLDER:
            self.vec_env_kwargs["start_method"] = "spawn"
        self._new_folder: Path | None = None
        self._envs: list[VecEnv] = []
        self._uuid = arguments.get("uuid_str", "")
        self._picks_eval_freq = "eval_freq" not in arguments or evaluation.is_zoos_default(self.eval_freq)
        self._episode_limit: int | None = None
        # The settings that one of our default entries leaves to the task's spaces.
        self._to_fit: set[str] = set()

    def setup_experiment(self) -> tuple[BaseAlgorithm, dict[str, Any]] | None:
        """The Zoo's, but that it builds the algorithm's safeguarded subclass."""
        unprocessed, saved = self.read_hyperparameters()
        hyperparams, self.env_wrapper, self.callbacks, self.vec_env_wrapper = self._preprocess_hyperparams(unprocessed)
        with contextlib.ExitStack() as unless_built:
            self.create_log_folder()
            # After a failed start or for a search, the folder would become the "latest" run and break enjoy.
            unless_built.callback(self._remove_folder, Path(self.save_path))
            self.create_callbacks()
            env = self.create_envs(1 if self.algo == "ars" or self.optimize_hyperparameters else self.n_envs)
            with spaces.advising(env.observation_space, env.action_space):
                self._hyperparams = self._preprocess_action_noise(hyperparams, saved, env)
                if self.optimize_hyperparameters and not self.continue_training:
                    return None
                model = self._build(env)
            self._save_config(saved)
            unless_built.pop_all()
        return model, saved

    def _build(self, env: VecEnv) -> BaseAlgorithm:
        if self.continue_training:
            return self._load_pretrained_agent(self._hyperparams, env)
        return safeguarded(ALGOS[self.algo])(env=env, **self._hyperparams, **self._from_flags())

    def _from_flags(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("seed", "tensorboard_log", "verbose", "device")}

    def _new_saver(self, *args: Any, **kwargs: Any) -> ResumableCallback:
        return ResumableCallback(*args, **kwargs)

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        wrapper = self.env_wrapper or (lambda env: env)
        with shadowed(self, env_wrapper=lambda env: spaces.require_arrays(wrapper(env))):
            env = super().create_envs(n_envs, eval_env, no_log)
        if not (eval_env or no_log):
            self._envs.append(env)
        return env

    def _remove_folder(self, folder: Path) -> None:
        """Windows and NFS cannot remove a monitor file that is open, and that error must not hide the user's own."""
        while self._envs:
            with contextlib.suppress(Exception):
                self._envs.pop().close()
        shutil.rmtree(folder, ignore_errors=True)

    def create_log_folder(self) -> None:
        # Creating the folder claims its number, so that runs started together don't share one.
        # The Zoo reads the folder's name as a pattern, and so sees no earlier run if it has brackets.
        number = get_latest_run_id(glob.escape(self.log_path), self.env_name)
        while self._new_folder is None:
            number += 1
            self._move_to(Path(self.log_path, f"{self.env_name}_{number}{self._uuid}"))
            os.makedirs(self.log_path, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.save_path)
                self._new_folder = Path(self.save_path)
        super().create_log_folder()

    def _move_to(self, run_folder: Path) -> None:
        self.save_path, self.params_path = str(run_folder), str(run_folder / self.env_name)

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        hyperparams = checked(self._read_with_overrides(), ALGOS[self.algo])
        if self.env_kwargs and "env_kwargs" in hyperparams:
            hyperparams["env_kwargs"] = self.env_kwargs
        self._hyperparams_as_read = deepcopy(hyperparams)
        if gym.spec(self.env_name.gym_id).max_episode_steps is None and not self._is_atari:
            self._episode_limit = max(
                self.n_timesteps if self.n_timesteps > 0 else hyperparams["n_timesteps"], evaluation.MIN_EPISODE_LIMIT
            )
        return hyperparams, OrderedDict(sorted(deepcopy(hyperparams).items()))

    def _starts_from_clone(self) -> bool:
        return self.continue_training and self.algo != "bc" and saved_class(self.trained_agent) == "BC"

    def _read_with_overrides(self) -> dict[str, Any]:
        first_run = params_folder_of(Path(self.trained_agent), self.env_name) if self.continue_training else None
        if self._starts_from_clone():
            first_run = None
        if first_run is not None and self._arguments.get("config") is None and (first_run / "config.yml").is_file():
            print(f"Keeping the hyperparameters and environment arguments of {first_run.parent}")
            hyperparams, env_kwargs = saved_settings(first_run)
            new = (self.custom_hyperparams or {}).get("env_kwargs") or {}
            self.env_kwargs = self.args.env_kwargs = env_kwargs | new | self.env_kwargs
        elif self.config.lower().endswith((".yml", ".yaml")):
            name, hyperparams = read_entry(self.config, self.env_name.gym_id, self._is_atari)
            if name == "default" and is_ours(self.algo) and ALGORITHMS[self.algo].hyperparams.samefile(self.config):
                self._to_fit = {"policy", "normalize", "buffer_size", "n_steps"} - (self.custom_hyperparams or {}).keys()
        else:
            return super().read_hyperparameters()[0]
        if self.storage and self.study_name and self.trial_id is not None:
            hyperparams |= self.load_trial(self.storage, self.study_name, self.trial_id)
        return hyperparams | (self.custom_hyperparams or {})

    def _preprocess_hyperparams(self, hyperparams: dict[str, Any]) -> Any:
        own_callbacks = stock_extras.take_callbacks(hyperparams, ALGOS[self.algo])
        if own_callbacks and self.optimize_hyperparameters:
            raise ValueError(
                "-optimize chooses the noise and one learning rate itself, so its trials would ignore this entry's noise_type,"
                " actor_learning_rate or critic_learning_rate. Leave those out, or compare them with sb3-ext sweep."
            )
        hyperparams, env_wrapper, callbacks, vec_env_wrapper = super()._preprocess_hyperparams(hyperparams)
        stock_extras.import_extractor(hyperparams)
        stock_extras.allow_random_goals(hyperparams)
        return hyperparams, env_wrapper, [*callbacks, *own_callbacks], vec_env_wrapper

    def _preprocess_action_noise(
        self, hyperparams: dict[str, Any], saved_hyperparams: dict[str, Any], env: VecEnv
    ) -> dict[str, Any]:
        fitted = spaces.fitting_settings(ALGOS[self.algo], env.observation_space) if self._to_fit else {}
        fitted = {name: value for name, value in fitted.items() if name in self._to_fit}
        hyperparams |= fitted
        if "normalize" in self._to_fit & saved_hyperparams.keys():
            fitted["normalize"] = self.normalize and (spaces.fitting_normalization(env.observation_space) or True)
        for record in (saved_hyperparams, self._hyperparams_as_read):
            record.update(deepcopy(fitted))
        if env.action_space.shape == () and "noise_type" not in hyperparams:
            # The Zoo would look for the length of its first axis.
            return hyperparams
        return super()._preprocess_action_noise(hyperparams, saved_hyperparams, env)

    @staticmethod
    def _preprocess_schedules(hyperparams: dict[str, Any]) -> dict[str, Any]:
        for name in ("learning_rate", "clip_range", "clip_range_vf", "delta_std"):
            if isinstance(hyperparams.get(name), str):
                hyperparams[name] = make_schedule(hyperparams[name], name)
        return hyperparams

    def create_callbacks(self) -> None:
        # The Zoo would evaluate without the env_kwargs of the YAML entry.
        self.eval_env_kwargs = self._eval_env_kwargs_args or self.env_kwargs
        if self._episode_limit is not None:
            self.eval_env_kwargs = {"max_episode_steps": self._episode_limit} | self.eval_env_kwargs
        if self._picks_eval_freq:
            self.eval_freq = evaluation.default_eval_freq(self.algo, int(self.n_timesteps))
        if self.save_freq >= 0:
            self._saver = self._new_saver(self.save_freq, self.save_path)
        else:
            steps = max(int(self.n_timesteps) // 10, MIN_DEFAULT_SAVE_FREQ)
            self._saver = self._new_saver(steps, self.save_path, save_seconds=DEFAULT_SAVE_SECONDS)
        self._saver._config = {
            "arguments": self._arguments,
            "hyperparams": self._hyperparams_as_read,
            "env_kwargs": self.env_kwargs,
            "episode_limit": self._episode_limit,
            "tracked_run": tracked_run_id(self.args),
        }
        super().create_callbacks()
        for callback in self.callbacks:
            if isinstance(callback, CheckpointCallback):
                callback.save_vecnormalize = True
        ending: dict[str, Any] = {
            "replace_last": self.algo == "bc",
            "episode_limit": self._episode_limit,
            "has_lives": self._is_atari,
        }
        if self.optimize_hyperparameters:
            # Each trial builds its callbacks from these names.
            named = self.specified_callbacks or []
            ours = {f"{evaluation.__name__}.CompleteEvaluations": ending}
            self.specified_callbacks = [*(named if isinstance(named, list) else [named]), ours]
        elif self.eval_freq > 0:
            self.callbacks.append(evaluation.CompleteEvaluations(**ending))
        # The Zoo ends the first callback by hand, even after an error, so that must not be the one that saves.
        self.callbacks = [*(self.callbacks or [ConvertCallback(None)]), self._saver]

    def _maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        if self.normalize and "normalize" in self._to_fit:
            self.normalize_kwargs |= spaces.fitting_normalization(env.observation_space)
        # Built from the settings alone: the Zoo would load a run's final statistics for any of its models.
        with shadowed(self, trained_agent=os.path.join(os.devnull, "none")):
            return super()._maybe_normalize(env, eval_env)

    def _load_pretrained_agent(self, hyperparams: dict[str, Any], env: VecEnv) -> BaseAlgorithm:
        statistics = saved_beside(self.trained_agent, "vecnormalize")
        if bool(self.normalize) != (statistics is not None) and (statistics is not None or not self._starts_from_clone()):
            raise ValueError(
                f"normalize cannot be {bool(self.normalize)}: {self.trained_agent} was saved "
                f"{'with' if statistics else 'without'} VecNormalize statistics beside it."
            )
        # What the user didn't ask for by name comes from the saved model where it cannot change.
        asked = hyperparams if self._arguments.get("config") else self.custom_hyperparams or {}
        dropped = {"policy", *(name for name in fixed_at_load(ALGOS[self.algo]) if name not in asked)}
        if "exploration_initial_eps" not in (self.custom_hyperparams or {}):
            # In a file, it describes a first run. Given by name, it asks to explore again.
            dropped.add("exploration_initial_eps")
        overrides = {name: value for name, value in hyperparams.items() if name not in dropped or self._starts_from_clone()}
        return warm_start(ALGOS[self.algo], self.trained_agent, env, **overrides | self._from_flags())

    def learn(self, model: BaseAlgorithm) -> None:
        # The Zoo's call has no way to say that the step counter goes on.
        learn = functools.partial(model.learn, reset_num_timesteps=model.num_timesteps == 0 and not model._custom_logger)
        first_step = model.num_timesteps
        try:
            with training_threads(model.policy, chosen=getattr(self.args, "num_threads", -1) > 0):
                super().learn(SimpleNamespace(learn=learn, env=model.env, policy=model.policy))  # type: ignore[arg-type]
        except Exception:
            self._saver._store.unlock()
            # An error before the first step is a failed start too.
            if self._new_folder is not None and model.num_timesteps == first_step and len(self._saver._store.paths()) <= 1:
                self._remove_folder(self._new_folder)
            raise

    def save_trained_model(self, model: BaseAlgorithm) -> None:
        super().save_trained_model(model)
        if self._saver._completed:
            write_summary(
                Path(self.save_path),
                algo=self.algo,
                env=self.env_name.gym_id,
                seed=self.seed,
                num_timesteps=model.num_timesteps,
                total_timesteps=model._total_timesteps,
                seconds=round(self._saver._seconds_before, 1),
            )
