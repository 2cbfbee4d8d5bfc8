"""The learned environment: a dynamics model, its scales, its endings, and what it knows of its own errors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch as th
from torch import Tensor, nn

from sb3_ext.common.arguments import constructor_parameters, refuse_unknown
from sb3_ext.hmbsac.history import Window
from sb3_ext.hmbsac.model.coverage import Coverage
from sb3_ext.hmbsac.model.dynamics import Dataset, Dynamics
from sb3_ext.hmbsac.model.endings import Endings
from sb3_ext.hmbsac.model.ensemble import Ensemble
from sb3_ext.hmbsac.model.losses import Moments
from sb3_ext.hmbsac.model.residuals import Residuals
from sb3_ext.hmbsac.model.reward_code import RewardCode
from sb3_ext.offpolicy.scaler import Scaler, Standardization
from sb3_ext.offpolicy.transitions import Transitions

MODEL_TYPES = ("heteroscedastic", "homoscedastic", "deterministic", "gp")
# Scaled inputs are clipped to this, which bounds the prediction and so keeps a rollout that has strayed finite.
INPUT_LIMIT = 50.0


class Units(NamedTuple):
    """The way from the environment's units to those of the dynamics model and back, as pure functions.

    :param causes: (inputs,) 1 for those that act on the plant. The others only reach the reward.
    :param target_std: It is 0, as ``target_mean`` is, for the columns that the model leaves as they are.
    """

    inputs: Standardization
    causes: Tensor
    target_mean: Tensor
    target_std: Tensor
    code: RewardCode

    def scale(self, state: Tensor, action: Tensor) -> Tensor:
        return self.inputs(th.cat([state, action], dim=1))

    def reward(self, outputs: Tensor) -> Tensor:
        """The (batch,) rewards of steps that do not terminate, from the model's scaled outputs."""
        return self.code.decode(self.target_mean[-1] + self.target_std[-1] * outputs[:, -1])


class WorldModel(nn.Module):
    """Maps a state and an action to the change of the observation and to the reward.

    :param normalize_inputs: Standardise each input by the data, or not, or divide it by the fixed scale in this list.
    :param normalize_targets: The same for each target, the reward's code included.
    :param kwargs: Arguments of ``Ensemble`` or ``SparseGP``.
    """

    temperature: Tensor
    n_fits: Tensor
    # The steps of the last fit that had all its data, and a sample of their states, where rollouts start.
    n_fitted_on: Tensor
    visited: Tensor
    # A ``RewardCode``, and the mean reward of the best tenth of the steps.
    reward_code: Tensor
    good_reward: Tensor
    # For each observation: whether it is set from outside, whether it acts on the others, and whether it seldom changes.
    is_exogenous: Tensor
    is_cause: Tensor
    is_held: Tensor
    # For each output, in scaled units: the predicted noise, the held-out error that a tenth exceed, and the epistemic
    # deviations that a tenth and a hundredth of the data exceed.
    usual_noise: Tensor
    usual_error: Tensor
    familiar: Tensor
    trusted: Tensor
    # ``Residuals``
    errors: Tensor
    jumps: Tensor
    # Held-out stretches: (n, size) first states, and (steps, n, ...) actions and observations, infinite past a break.
    held_out_starts: Tensor
    held_out_actions: Tensor
    held_out_obs: Tensor
    # The least share of an action's variance in the data that the state does not explain.
    action_freedom: Tensor

    def __init__(
        self,
        window: Window,
        model_type: str,
        normalize_inputs: bool | Sequence[float] = True,
        normalize_targets: bool | Sequence[float] = True,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.window, self.noise_varies = window, model_type == "heteroscedastic"
        n, n_inputs = window.obs_size, window.size + window.action_size
        _check_scales("normalize_inputs", normalize_inputs, n + window.action_size)
        _check_scales("normalize_targets", normalize_targets, n + 1)
        if not isinstance(normalize_inputs, bool):
            of_obs, of_actions = th.tensor(normalize_inputs, dtype=th.float32).split([n, window.action_size])
            normalize_inputs = th.cat([window.spread(of_obs, of_obs, of_actions, 1.0), of_actions]).tolist()
        self.dynamics = _make_dynamics(model_type, n_inputs, n + 1, kwargs)
        self.input_scaler, self.target_scaler = Scaler(n_inputs, normalize_inputs), Scaler(n + 1, normalize_targets)
        self.endings = Endings(n_inputs, window.size)
        buffers = {
            **dict.fromkeys(("temperature", "action_freedom"), th.ones(())),
            **dict.fromkeys(("n_fits", "n_fitted_on"), th.zeros((), dtype=th.int64)),
            **dict.fromkeys(("visited", "held_out_starts"), th.zeros(0, window.size)),
            **dict.fromkeys(("is_exogenous", "is_held"), th.zeros(n, dtype=th.bool)),
            **dict.fromkeys(("usual_noise", "familiar", "trusted"), th.ones(n + 1)),
            "usual_error": th.full((n + 1,), th.inf),
            "is_cause": th.ones(n, dtype=th.bool),
            "reward_code": th.tensor([0.0, 1.0, 0.0, 0.0]),
            "good_reward": th.zeros(()),
            "errors": th.zeros(1, n + 1),
            "jumps": th.full((1, n), th.inf),
            "held_out_actions": th.zeros(0, 0, window.action_size),
            "held_out_obs": th.zeros(0, 0, n),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value.clone())

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        """The samples of data take the length that they were saved with."""
        for name in ("visited", "errors", "jumps", "held_out_starts", "held_out_actions", "held_out_obs"):
            _fit_length(self, name, state_dict.get(name))
        for name in ("states", "pays"):
            _fit_length(self.endings, name, state_dict.get(f"endings.{name}"))
        return super().load_state_dict(state_dict, strict, assign)

    @property
    def code(self) -> RewardCode:
        return RewardCode(*self.reward_code.unbind())

    @property
    def residuals(self) -> Residuals:
        return Residuals(self.errors, self.jumps)

    def held_out_steps(self) -> Transitions:
        """The first of each held-out stretch, without rewards."""
        state, action, zeros = self.held_out_starts, self.held_out_actions[0], th.zeros_like(self.held_out_starts[:, 0])
        return Transitions(state, action, zeros, self.window.shift(state, action, self.held_out_obs[0]), zeros)

    def hides_inputs(self) -> bool:
        """Whether the reward depends on inputs that the dynamics do not get, and so takes a pass of its own."""
        return not self.is_cause.all()

    def units(self) -> Units:
        targets, is_cause = self.target_scaler, self.is_cause.float()
        causes = nn.functional.pad(self.window.spread(is_cause, is_cause, 1.0, 1.0), (0, self.window.action_size), value=1.0)
        moved = nn.functional.pad(~self.is_exogenous, (0, 1), value=True)
        # What has never varied is predicted exactly, since an error in it would have no scale to be small against.
        inputs = self.input_scaler.frozen(INPUT_LIMIT if self.input_scaler.follows_data else th.inf)
        return Units(inputs, causes, targets.mean * moved, targets.std * targets.varies * moved, self.code)

    def coverage(self) -> Coverage:
        return Coverage.of(self.scale_states(self.visited))

    def scale_states(self, states: Tensor) -> Tensor:
        """(n, size) states as the dynamics get them."""
        units, actions = self.units(), states.new_zeros(len(states), self.window.action_size)
        return (units.scale(states, actions) * units.causes)[:, : self.window.size]

    def targets(self, data: Transitions) -> Tensor:
        """(n, outputs), before they are scaled."""
        change = (data.next_obs - data.obs)[:, : self.window.obs_size]
        return th.cat([change, self.code.encode(data.reward)[:, None]], dim=1)

    def dataset(self, data: Transitions) -> Dataset:
        """With all inputs. What is set from outside has no change to learn."""
        targets = self.target_scaler(self.targets(data))
        targets[:, :-1] *= ~self.is_exogenous
        # Under a robust loss, a column that seldom changes would be learned as one that never does.
        is_smooth = nn.functional.pad(~self.is_held, (0, 1), value=False)
        inputs = self.units().scale(data.obs, data.action)
        return Dataset(inputs, targets, is_smooth, self.target_scaler.mean[-1], self.target_scaler.std[-1])

    @th.no_grad()
    def predict(self, state: Tensor, action: Tensor) -> Moments:
        """One step of the whole model, in scaled units."""
        whole, units = self.dynamics.whole(), self.units()
        inputs = units.scale(state, action)
        predicted = whole(inputs * units.causes)
        if self.hides_inputs():
            predicted.mean[:, -1] = whole.mean(inputs)[:, -1]
        return predicted

    def assess(self, data: Transitions) -> tuple[Moments, Tensor]:
        """The predictions for real steps, and their (n, outputs) scaled errors."""
        predicted = self.predict(data.obs, data.action)
        return predicted, self.dataset(data).errors(predicted.mean)


def _fit_length(module: nn.Module, name: str, saved: Tensor | None) -> None:
    own = getattr(module, name)
    if saved is not None and (own.ndim == 1 or saved.shape[-1] == own.shape[-1]):
        setattr(module, name, own.new_zeros(saved.shape))


def _check_scales(name: str, setting: Any, size: int) -> None:
    if not isinstance(setting, bool) and (not isinstance(setting, list | tuple) or len(setting) != size or min(setting) <= 0):
        raise ValueError(f"{name} must be True, False or a list of {size} positive scales, got {setting!r}")


def _make_dynamics(model_type: str, n_inputs: int, n_outputs: int, kwargs: dict[str, Any]) -> Dynamics:
    refuse_unknown([model_type], MODEL_TYPES, "model_type")
    given: dict[str, Any] = {"n_inputs": n_inputs, "n_outputs": n_outputs}
    if model_type == "gp":
        from sb3_ext.hmbsac.model.gp import SparseGP

        cls: type[Dynamics] = SparseGP
    else:
        cls, given["kind"] = Ensemble, model_type
    known = constructor_parameters(cls).keys() - given.keys() | {"normalize_inputs", "normalize_targets"}
    refuse_unknown(kwargs, known, f"model_kwargs for model_type={model_type!r}")
    return cls(**given, **kwargs)
