"""MPC: SB3's hooks around the planner."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import FloatSchedule
from torch import Tensor

from sb3_ext.common.arguments import FunctionLike, arguments_for, require_between, require_integers
from sb3_ext.common.patching import shadowed
from sb3_ext.common.schedules import ScheduleLike, make_schedule
from sb3_ext.common.spaces import Batch
from sb3_ext.common.threads import training_threads
from sb3_ext.mpc.policies import MPCPolicy
from sb3_ext.plants import accuracy, gate, questions, validation
from sb3_ext.plants.algorithm import ModelBased
from sb3_ext.plants.planner import Planner, Situation
from sb3_ext.plants.replay import Sequences
from sb3_ext.plants.shield import Watch
from sb3_ext.world import training
from sb3_ext.world.ensemble import Ensemble

Future = np.ndarray | Mapping[int | str, np.ndarray] | None
# What is carried from step to step, for each environment: the last state, the estimate of the load, and the plan.
Memory = tuple[np.ndarray, ...]

LEAST_HORIZON, MAX_HORIZON = 10, 1000


class MPC(ModelBased):
    """Model predictive control on a learned model. It trains no policy, so a new reward or limit counts at once.

    Arguments that are not listed here are ``MBSAC``'s.

    :param learning_rate: The model's rate, or its schedule. 1.5e-3 for an ensemble and 4e-2 for a GP.
    :param batch_size: Minibatch size of each member of the model.
    :param gamma: The discount within a plan.
    :param horizon: Steps to look ahead. By default those in which the model's step responses settle, from 10 to 100.
    :param move_cost: What a squared move of an action costs, in the reward's units: one number, or one for each. By default
        the least at which the model's usual error moves no action more than the logs did, or than 1% of its range.
    :param backup_policy: With one, the shield checks each planned action too, and this controller may take over.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"MlpPolicy": MPCPolicy, "MultiInputPolicy": MPCPolicy}
    _plans = True
    # The model is all that it learns.
    model_learning_rate: Any = property(lambda self: self.learning_rate)
    model_batch_size: Any = property(lambda self: self.batch_size)
    _with_weights = ("_usual_moves",)
    horizon: int | None
    # How far each action moved in a step of the first data, which is another controller's.
    _usual_moves: Sequence[float] = ()
    # The memory of the real steps, the future that ``act`` was given, and the planner of the last fit.
    _memory: Memory = ()
    _future: Future = None
    _known_planner: Planner | None = None

    def __init__(
        self,
        policy: str | type[MPCPolicy],
        env: GymEnv | str | None,
        learning_rate: ScheduleLike | None = None,
        buffer_size: int = 1_000_000,
        learning_starts: int | None = None,
        batch_size: int | None = None,
        gamma: float = 1.0,
        *,
        horizon: int | None = None,
        move_cost: float | Sequence[float] | None = None,
        reward_fn: FunctionLike | None = None,
        termination_fn: FunctionLike | None = None,
        history: int | tuple[int, int] | Literal["auto"] = "auto",
        exogenous: Sequence[int | str] | None = None,
        observation_limits: Mapping[int | str, tuple[float | None, float | None]] | None = None,
        constraint_fn: FunctionLike | None = None,
        max_action_change: float | Sequence[float] | None = None,
        warmup_policy: FunctionLike | None = None,
        backup_policy: FunctionLike | None = None,
        shield: bool = True,
        max_outage: int = 0,
        action_noise: ActionNoise | None = None,
        model_type: Literal["heteroscedastic", "homoscedastic", "deterministic", "gp"] = "heteroscedastic",
        model_kwargs: dict[str, Any] | None = None,
        model_train_freq: int | None = None,
        model_gradient_steps: int | None = None,
        holdout_ratio: float = 0.1,
        calibrate: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        super().__init__(**arguments_for(MPC, locals()))

    def _check_settings(self) -> None:
        super()._check_settings()
        for name in validation.given(self, "horizon"):
            require_integers(self, 1, name)
            require_between(name, getattr(self, name), 1, MAX_HORIZON)

    def _setup_lr_schedule(self) -> None:
        rate = Ensemble.default_learning_rate if self.learning_rate is None else self.learning_rate
        self.lr_schedule = FloatSchedule(make_schedule(rate, "learning_rate"))

    def check_export(self) -> None:
        """``export_onnx`` calls this."""
        raise ValueError("MPC solves a problem at every step, so it has no ONNX file. For one, train MBSAC on the same logs.")

    def train(self, gradient_steps: int, batch_size: int) -> None:
        """Fit the model, if that is due. Each fit counts as an update."""
        if self._fit_is_due():
            self._fit(is_long=self._n_updates == 0 and self._gate.warmup is not None)
            self._n_updates += 1
        rate = None if self.learning_rate is None else self._now("learning_rate")
        self.logger.record("train/learning_rate", training.learning_rates(self.world_model, rate)[0], "stdout")

    def _train_offline(self, gradient_steps: int, at_once: int) -> Iterator[int]:
        self._fit(is_long=True)
        self._n_updates += 1
        yield 1

    def _fit(self, is_long: bool = False, trains: bool = True) -> Sequences:
        self._known_task = None
        data = super()._fit(is_long, trains)
        self._usual_moves = self._usual_moves or data.steps.action.diff(dim=0).abs().mean(0).nan_to_num(0.0).tolist()
        return data

    def _watch(self) -> Watch | None:
        if (watch := super()._watch()) is None or not self._is_trained() or self.backup_policy is not None:
            return watch
        # The plan keeps the limits. The shield would judge its first action by what holding it does.
        return watch._replace(backup_policy=None, is_planned=self.max_outage == 0)

    def _planner(self) -> Planner:
        task, world = self._task(), self.world_model
        if self._known_planner is None or self._known_planner.task is not task:
            if (horizon := self.horizon) is None:
                usual = world.usual_steps(task.policy.actions, th.Generator().manual_seed(0))
                horizon = max(int(accuracy.timing(accuracy.step_responses(task, usual))[1].max()), LEAST_HORIZON)
            costs = None if self.move_cost is None else validation.move_costs(self.move_cost, self.action_space)
            self._known_planner = Planner(task, horizon, self.gamma, costs, self._usual_moves)
        return self._known_planner

    @th.no_grad()
    def _plan(self, states: Tensor, memory: Memory, future: Future) -> tuple[Tensor, Memory]:
        """The vectors for these states, and what to remember."""
        planner, window, world = self._planner(), self.policy.window, self.world_model
        known = questions.known_future(self.policy, future, planner.task.exogenous, planner.horizon, "future")
        goes_on = window.last_action(states)[1]
        states = window.fill_in(states, world.input_scaler.mean[window.size :])
        loads = th.zeros_like(states[:, : window.obs_size])
        plans = self.policy.actions.nearest(window.last_action(states)[0])[:, None]
        if memory and memory[0].shape == states.shape:
            previous, load, plan = (states.new_tensor(part) for part in memory)
            loads, plans = planner.next_load(load, previous, states).where(goes_on, 0.0), plan.where(goes_on[..., None], plans)
        held = states[:, None, : window.obs_size].where(world.is_exogenous, th.nan).expand(-1, planner.horizon, -1)
        futures = held if known is None else th.where(known[:, 0].isnan(), held, known[:, 0])
        situations = map(Situation, states[:, None], loads[:, None], futures)
        plans = th.stack([planner.plan(now, plan) for now, plan in zip(situations, plans, strict=True)])
        return plans[:, 0], tuple(part.cpu().numpy() for part in (states, loads, plans))

    def _propose(self, states: Tensor, deterministic: bool) -> Tensor:
        vectors, self._memory = self._plan(states, self._memory, self._future)
        self.logger.record("plan/horizon", self._planner().horizon)
        self.logger.record("plan/failures", self._planner().n_failures)
        return vectors

    def act(
        self, obs: Batch, deterministic: bool = False, *, last_action: np.ndarray | None = None, future: Future = None
    ) -> np.ndarray:
        """The action to apply next. Call ``observe`` once it has been. Only ``action_noise`` adds noise to it.

        :param last_action: The one that the plant is at rest under, to take it over from another controller without a bump.
        :param future: What the exogenous columns will show after this action and the next ones, as for ``simulate``. Its last
            row is held from there on. Without it, they stay as they are.
        """
        if last_action is not None:
            self._memory = ()
        with shadowed(self, _future=future):
            return super().act(obs, deterministic, last_action=last_action)

    def predict(
        self,
        observation: Batch,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        *,
        future: Future = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3. The state carries the past, the estimate of the load and the plan, so pass it on.

        :param future: As for ``act``, in the environment's own units. It is the same for all environments.
        """
        self._follow_normalizer()
        memory, state = (state[1:4], (state[0], *state[4:])) if state is not None and len(state) > 3 else ((), state)
        state, episode_start = self._carried(state, episode_start)
        if state is None and self.policy.window[2:] == (0, 1) and self.max_action_change is None:
            episode_start = np.ones(1, bool)

        def propose(states: Tensor) -> Tensor:
            nonlocal memory
            vectors, memory = self._plan(states, memory, future)
            return vectors

        with training_threads(self.policy):
            action, state = gate.predict(
                self._task(), self._watch(), observation, state, episode_start, deterministic, propose
            )
        assert state is not None
        return action, (state[0], *memory, *state[1:])

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_known_planner"]
