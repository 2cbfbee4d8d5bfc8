"""The base of the algorithms that learn a model of their task: its settings, its fits and the way of its actions."""

import time
import warnings
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from torch import Tensor

from sb3_ext.common.arguments import FunctionLike, arguments_for
from sb3_ext.common.pipeline import ObservationPipeline
from sb3_ext.common.schedules import ScheduleLike
from sb3_ext.common.spaces import Batch
from sb3_ext.offpolicy.base import ExtOffPolicy
from sb3_ext.offpolicy.compiler import UpdateRunner
from sb3_ext.offpolicy.observations import Normalizer
from sb3_ext.plants import accuracy, drift, goals, review, validation
from sb3_ext.plants.forecast import Record
from sb3_ext.plants.gate import Gate
from sb3_ext.plants.limits import LimitKeeper, Limits, parse_bounds
from sb3_ext.plants.own_loop import OwnLoop
from sb3_ext.plants.replay import Ledger, Replay, Sequences
from sb3_ext.plants.saved_functions import Missing
from sb3_ext.plants.shield import Watch
from sb3_ext.plants.task import Task, user_function
from sb3_ext.plants.terms import MoveCost
from sb3_ext.world import training
from sb3_ext.world.fitting import Fit, long_rounds
from sb3_ext.world.history import Window
from sb3_ext.world.imagine import Rules, Term
from sb3_ext.world.model import WorldModel, default_width, ensemble_kwargs
from sb3_ext.world.policy import WindowPolicy
from sb3_ext.world.steps import Steps

# The attributes that hold the parts which keep books. A saved model holds their state.
PARTS: dict[str, Any] = {
    "_ledger": Ledger,
    "_reviewer": review.Reviewer,
    "_regimes": drift.Regimes,
    "_record": Record,
    "_keeper": LimitKeeper,
    "_gate": Gate,
    "_loop": OwnLoop,
}
# Where there are limits, the model is fitted during the warm-up too, from this many steps on.
LEAST_DATA_TO_GUARD = 50
# The figures of a fit that are printed. The others only go to files.
PRINTED = ("error_vs_no_change", "reward_error")


class ModelLearner(ExtOffPolicy):
    """A subclass spells out its arguments, passes them all on by name, and gives ``_propose``."""

    _fixed_at_load: ClassVar[tuple[str, ...]] = ("policy_kwargs", "model_type", "model_kwargs", "history")
    _takes_whole_numbers = True
    # A planner needs the model's errors many steps ahead, and a long window costs it little.
    _plans: ClassVar[bool] = False
    policy: WindowPolicy
    model_type: str
    model_kwargs: dict[str, Any]
    model_learning_rate: ScheduleLike | None
    model_train_freq: int | None
    model_gradient_steps: int | None
    model_batch_size: int
    holdout_ratio: float
    calibrate: bool
    reward_fn: FunctionLike | None
    termination_fn: FunctionLike | None
    warmup_policy: FunctionLike | None
    history: Any
    exogenous: Sequence[int | str] | None
    observation_limits: Mapping[int | str, tuple[float | None, float | None]] | None
    constraint_fn: FunctionLike | None
    max_action_change: float | Sequence[float] | None
    move_cost: float | Sequence[float] | None
    backup_policy: FunctionLike | None
    shield: bool
    max_outage: int
    _ledger: Ledger
    _reviewer: review.Reviewer
    _regimes: drift.Regimes
    _record: Record
    _keeper: LimitKeeper
    _gate: Gate
    _loop: OwnLoop
    # The steps of the last fit, the task as it was last put together, and whether a history has appeared since the load.
    _steps: Steps | None = None
    _known_task: Task | None = None
    _history_is_new = False
    _bfloat16 = False

    def __init__(self, **arguments: Any) -> None:
        setup, shared = arguments.pop("_init_setup_model"), arguments_for(OffPolicyAlgorithm, arguments)
        kinds = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
        super().__init__(**shared, support_multi_env=True, sde_support=False, supported_action_spaces=kinds)
        for name in [name for name in arguments if name not in shared]:
            setattr(self, name, arguments[name])
        self.model_kwargs = self.model_kwargs or {}
        if setup:
            self._setup_model()

    @abstractmethod
    def _propose(self, states: Tensor, deterministic: bool) -> Tensor:
        """The (environments, dim(a)) vectors that the trained policy wants in these states."""

    def _is_trained(self) -> bool:
        return self._n_updates > 0

    def _model_runner(self) -> UpdateRunner:
        """What runs the model's training."""
        return UpdateRunner(False, False, self.device)

    # Settings

    def _task_size(self) -> int:
        return spaces.flatdim(self.observation_space) + spaces.flatdim(self.action_space)

    def _has_limits(self) -> bool:
        return self.observation_limits is not None or self.constraint_fn is not None

    def _check_settings(self) -> None:
        if self.learning_starts is None:
            self.learning_starts = review.warm_up(self._task_size())
        for name in ("batch_size", "model_batch_size"):
            if getattr(self, name) is None:
                setattr(self, name, min(default_width(self._task_size()), 128))
        super()._check_settings()
        validation.check_settings(self)

    def _apply_overrides(self, previous: dict[str, Any]) -> None:
        super()._apply_overrides(previous)
        changed = {name for name, value in previous.items() if repr(value) != repr(getattr(self, name, None))}
        self._known_task = None
        if previous.keys() & {"max_action_change", "move_cost"}:
            self._restrain_moves()
        if self.env is not None:
            self._task()
        self._reviewer.is_outdated |= bool(changed & {"reward_fn", "exogenous"})
        if changed & {"observation_limits", "constraint_fn"}:
            self._keeper.deviations, self._keeper.weights, self._keeper.n_updates_before = [], [], self._n_updates
        if changed & {"warmup_policy", "backup_policy"}:
            self._gate.warmup = self._gate.backup = None

    def _data_needed(self) -> int:
        # A fitted model has remembered states to train on, and may have to follow a changed task soon.
        is_fitted = self._is_trained() and self.world_model.n_fits > 0
        return min(super()._data_needed(), review.steps_between_fits(self._task_size(), 0) if is_fitted else 2**62)

    # Building the parts

    def _setup_model(self) -> None:
        if is_new := not hasattr(self, "_sb3_ext_format"):
            # A loaded model keeps the networks that it was saved with, whatever the defaults say now.
            for name in {"window", "max_action_change"} & self.policy_kwargs.keys():
                raise ValueError(f"policy_kwargs cannot hold {name}. Give history or max_action_change to the algorithm.")
            self.policy_kwargs = self.policy_kwargs | {"window": list(validation.given_window(self.history) or (0, 0))}
            if self.model_type != "gp":
                self.model_kwargs = ensemble_kwargs(self._task_size(), self.model_kwargs)
        super()._setup_model()
        vars(self).update({name: part() for name, part in PARTS.items()})
        self._setup_networks()
        if is_new:
            self._restrain_moves()

    def _setup_networks(self) -> None:
        """The world model, and the optimisers that go with it and with the policy."""
        self.world_model = WorldModel(self.policy.window, self.model_type, **self.model_kwargs).to(self.device)
        self.model_optimizer = training.make_optimizer(self.world_model)
        self._steps = self._known_task = None

    def _widen(self, window: Window) -> None:
        """The policy and the model answer as before, until they have learned what the longer past tells."""
        policy, world = self.policy.state_dict(), self.world_model.state_dict()
        kwargs: dict[str, Any] = self.policy_kwargs | {"window": list(window[2:])}
        wider = self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **kwargs).to(self.device)
        vars(self).update(policy=wider, policy_kwargs=kwargs)
        self._setup_networks()
        self.policy.load_state_dict(policy)
        self.world_model.load_state_dict(world)

    def _restrain_moves(self) -> None:
        """The policy keeps the limit on a change itself. For that, and for a cost of moves, it must know its last action."""
        self.policy.limit_action_change(self.max_action_change)
        given = {} if self.max_action_change is None else {"max_action_change": np.asarray(self.max_action_change).tolist()}
        vars(self)["policy_kwargs"] = {k: v for k, v in self.policy_kwargs.items() if k != "max_action_change"} | given
        if (given or np.any(self.move_cost)) and self.policy.window.n_actions == 0:
            self._widen(self.policy.window._replace(n_actions=1))
        self._known_task = None

    def _rule(self, name: str, method: str) -> Any:
        """The user's function, or else that of a goal environment."""
        if (source := getattr(self, name)) is not None:
            return user_function(source, name, self.policy)
        is_offered = self.env is not None and goals.goal_columns(self.policy.layout)[0] and self.env.has_attr(method)
        if self.env is not None and is_offered and method not in self._reviewer.distrusted:
            try:
                return user_function(goals.GoalRule(self.env, method), method, self.policy)
            except ValueError as error:
                self._reviewer.distrust(method, f"fails on batches of goals without their info ({error.__cause__!r})")
        return None

    def _task(self) -> Task:
        if self._known_task is None:
            for name in ("reward_fn", "termination_fn", "constraint_fn", "backup_policy"):
                if isinstance(function := getattr(self, name), Missing):
                    function()
            policy, layout = self.policy, self.policy.layout
            constraint_fn = user_function(self.constraint_fn, "constraint_fn", policy, 2)
            self._known_task = Task(
                policy,
                self.world_model,
                Rules(self._rule("reward_fn", "compute_reward"), self._rule("termination_fn", "compute_terminated")),
                Limits(parse_bounds(self.observation_limits, layout), constraint_fn, policy.actions)
                if self._has_limits()
                else None,
                validation.exogenous_columns(self.exogenous, layout),
                None if self.env is None else ObservationPipeline(self.env),
                layout.bounds(self.device),
            )
        return self._known_task

    def _replay(self) -> Replay:
        assert self.replay_buffer is not None
        return Replay(self.replay_buffer, self._ledger, self._task())

    def _follow_normalizer(self) -> None:
        if self._vec_normalize_env is not None:
            self.policy.follow(Normalizer(self._vec_normalize_env, self.policy.layout, self.device))

    def _terms(self) -> list[Term]:
        """What the limits and the moves cost."""
        task, terms = self._task(), list[Term]()
        if task.limits is not None:
            terms.append(self._keeper.penalty(task.limits, task.world))
        if np.any(self.move_cost):
            terms.append(MoveCost(task.world.visited.new_tensor(validation.move_costs(self.move_cost, self.action_space))))
        return terms

    # Fits

    def _fit_interval(self) -> int:
        replay = self._replay()
        return min(self.model_train_freq or review.steps_between_fits(self._task_size(), len(replay)), replay.capacity)

    def _steps_of_fit(self, n_new: int) -> int:
        return self.model_gradient_steps or review.steps_of_fit(n_new, len(self._replay()))

    def _fit_is_due(self) -> bool:
        is_due = self._steps is None or self._reviewer.is_outdated or self._ledger.n_new >= self._fit_interval()
        return is_due and len(self._replay()) >= 2

    def _fit(self, is_long: bool = False, trains: bool = True) -> Sequences:
        """Take in the new steps, bring the scales and the model up to date, and return the real steps.

        :param is_long: Fit for as long as the amount of data calls for, as after any change of what there is to learn.
        """
        start, reviewer = time.perf_counter(), self._reviewer
        self._follow_normalizer()
        if not reviewer.checks_goal_rules(self._task(), self._replay()):
            self._known_task = None
        data, change, figures = reviewer.read(self._task(), self._replay(), self._regimes)
        if change is not None and change.column is None:
            # Their moments belong to the weights of the regime that was left.
            for name in self._get_torch_save_params()[0]:
                getattr(getattr(self, name), "state", {}).clear()
        is_long |= reviewer.is_outdated and self._is_trained()
        if self._identify(data):
            data, is_long = self._replay().read()[0], is_long or self._is_trained()
        task, replay = self._task(), self._replay()
        capacity = 2 * max(replay.most_read, self.n_envs) + drift.ENOUGH_DATA
        if self._steps is None or len(self._steps.table) != capacity:
            self._steps = Steps.empty(self.policy.window, capacity, self.device)
        lesson = reviewer.prepare(task, replay, self._regimes, data, self._steps, self.holdout_ratio, self._is_trained())
        if trains and is_long:
            rounds = long_rounds(len(replay), task.rules.reward_fn is None or bool(data.steps.terminated.any()))
            self._model_fit().run_rounds([self._steps_of_fit(len(replay)) * each for each in rounds], lesson.holdout)
        elif trains and (n_steps := self._steps_of_fit(self._ledger.n_new) - round(reviewer.n_trained)) > 0:
            self._model_fit().run(n_steps)
        if lesson.missing == 0:
            is_held = lesson.data.is_held_out(self.holdout_ratio)
            figures |= accuracy.weigh_network(task, lesson.data, is_held, is_long or self._plans)
            if is_long:
                self.logger.info(accuracy.report(task))
        figures |= reviewer.measure(task, replay, lesson, self.calibrate)
        self._ledger.n_new, reviewer.is_outdated, self._keeper.deviations = 0, False, []
        figures |= {"past_observations": self.policy.window.n_changes, "past_actions": self.policy.window.n_actions}
        for name, value in figures.items():
            self.logger.record(f"model/{name}", value, None if name in PRINTED else "stdout")
        self.logger.record("time/fit", time.perf_counter() - start, "stdout")
        return lesson.data

    def _identify(self, data: Sequences) -> bool:
        """Tell the user what is found. Returns whether the window has grown."""
        task, before = self._task(), self.world_model.is_exogenous.clone()
        window = self._reviewer.identify(task, self._replay(), data, self.holdout_ratio, self.history == "auto", self._plans)
        if found := (task.world.is_exogenous & ~before).nonzero().flatten().tolist():
            self.logger.info(f"Set from outside: {', '.join(map(task.policy.layout.name, found))}")
        if window == task.policy.window:
            return False
        history = f"a history of {window[2]} observations and {window[3]} actions"
        message = f"The observation is not the whole state: the agent takes {history}."
        if self.num_timesteps > 0:
            self._history_is_new = True
            warnings.warn(f"{message} From now on, pass predict the state that it returns.", stacklevel=2)
        else:
            self.logger.info(message)
        self._widen(window)
        return True

    def _model_fit(self) -> Fit:
        assert self._steps is not None
        world, runner = self.world_model, self._model_runner()
        if not world.dynamics.is_traceable:
            runner.graphs.give_up("a Gaussian process reads values back")
        trainer = training.make_trainer(world, self.model_optimizer, self._steps, self.model_batch_size, self._bfloat16)
        rate = None if self.model_learning_rate is None else self._now("model_learning_rate")
        return Fit(world, runner, trainer, training.learning_rates(world, rate))

    # Real steps

    def _on_env_reset(self) -> None:
        self._gate.reset()

    def _watch(self) -> Watch | None:
        """None unless actions are to be shielded."""
        if not (self.shield and self._has_limits()):
            return None
        limits, world = self._task().limits, self.world_model
        penalty = self._keeper.penalty(limits, world) if limits is not None and world.n_fits > 0 else None
        return Watch(penalty, self.backup_policy or self.warmup_policy, self.max_outage, self._is_trained())

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        obs = self._last_obs if self._vec_normalize_env is None else self._last_original_obs
        vectors = self._decide(obs, action_noise, deterministic=False)
        return self.policy.to_actions(vectors), self.policy.to_stored(vectors)

    def _decide(self, obs: Batch, noise: ActionNoise | None, deterministic: bool) -> Tensor:
        """The vectors to apply, for a batch of raw observations."""
        is_trained = self._is_trained()
        if (
            self.shield
            and self._has_limits()
            and not is_trained
            and len(self._replay()) >= LEAST_DATA_TO_GUARD
            and self._fit_is_due()
        ):
            self._fit()
        self._follow_normalizer()
        task, gate, flat = self._task(), self._gate, self.policy.layout.flatten(obs, self.device)
        with th.no_grad():
            if gate.state is None and (last := self._replay().last_actions()) is not None:
                gate.take_over(task, flat, last, None)
            states, watch = gate.see(task.policy, flat), self._watch()
            if not flat.isfinite().all():
                return gate.admit(task, None, watch)
            if is_trained:
                gate.warmup, wanted = None, self._propose(states, deterministic)
            elif self.warmup_policy is not None:
                wanted = gate.warm_up(task, self.warmup_policy, states)
            else:
                wanted = task.policy.to_vectors(np.array([self.action_space.sample() for _ in states]))
            if noise is not None and not deterministic:
                wanted = task.policy.actions.nearest(
                    (wanted + wanted.new_tensor(noise()).view(-1, wanted.shape[1])).clamp(-1, 1)
                )
            vectors = gate.admit(task, wanted, watch)
        if watch is not None:
            self.logger.record("limits/overruled", gate.n_overruled / max(gate.n_guarded, 1))
        return vectors

    def _store_transition(
        self, replay_buffer: Any, action: Any, new_obs: Any, reward: Any, dones: np.ndarray, infos: Any
    ) -> None:
        self._ledger.count(replay_buffer)
        super()._store_transition(replay_buffer, action, new_obs, reward, dones, infos)
        self._ledger.count(replay_buffer)
        seen = self.policy.layout.flatten(
            self._last_obs if self._vec_normalize_env is None else self._last_original_obs, self.device
        )
        self._gate.commit(self.policy, self.policy.to_vectors(self.policy.unscale_action(action)), seen, dones)
        if (limits := self._task().limits) is not None:
            self._keeper.count(limits.of(self._replay().newest(replay_buffer.n_envs)))
            self.logger.record("limits/violations", self._keeper.n_violations)
            self.logger.record("limits/worst_margin", self._keeper.worst_margin)

    def _present_parameters(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The longer of the two windows holds. Optimisers that belong to the shorter one start afresh."""
        if "policy" not in saved:
            return saved
        window, own = Window(*saved["policy"]["_extra_state"]), self.policy.window
        longer = own._replace(n_changes=max(own[2], window[2]), n_actions=max(own[3], window[3]))
        if longer != own:
            if self.history != "auto":
                raise ValueError(
                    f"These parameters have a history of {window[2:]}, and this model has history={self.history}."
                )
            self._widen(longer)
        if "_loading" not in vars(self):
            self._keeper.deviations, self._record, self._steps = [], Record(), None
        afresh = {name: getattr(self, name).state_dict() for name in saved if name.endswith("optimizer") and longer != window}
        return saved | afresh

    def get_checkpoint_state(self) -> dict[str, Any]:
        """What an exact resume needs beyond the saved model."""
        steps = self._steps
        return {
            "steps": steps
            and (
                len(steps.table),
                [part[: steps.count].cpu().clone() for part in steps[:2]],
                [part.cpu() for part in steps[2:]],
            )
        }

    def set_checkpoint_state(self, state: dict[str, Any]) -> None:
        if state.get("steps") is not None:
            capacity, rows, others = state["steps"]
            self._steps = Steps.empty(self.policy.window, capacity, self.device)
            th._foreach_copy_([part[: len(rows[0])] for part in self._steps[:2]] + list(self._steps[2:]), rows + others)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *PARTS, "_steps", "_known_task", "_history_is_new"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "world_model", "model_optimizer"], []
