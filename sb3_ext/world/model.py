"""The learned task: its dynamics, its reward and its endings, their scales, and what it knows of its own errors."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch as th
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_ext.common.arguments import constructor_parameters, refuse_unknown
from sb3_ext.offpolicy.networks import UNIT_GAIN, MLPFunction, StackedMLP
from sb3_ext.offpolicy.scaler import Scaler, Standardization
from sb3_ext.offpolicy.transitions import Transitions
from sb3_ext.world import losses
from sb3_ext.world.actions import Actions
from sb3_ext.world.dynamics import Dynamics, Predictor
from sb3_ext.world.ensemble import Ensemble
from sb3_ext.world.history import Window, widened

MODEL_TYPES = ("heteroscedastic", "homoscedastic", "deterministic", "gp")
# Scaled inputs are clipped to this, which bounds the prediction and so keeps a rollout that has strayed finite.
INPUT_LIMIT = 50.0
# The real states and the held-out errors that the model keeps.
N_VISITED = 1024
# The steps ahead at which it is judged.
N_AHEAD = 25
# Endings are rare, so one row in so many of each batch for their network is one.
ENDING_PERIOD = 8
ENDING_ARCH, LOGIT_GAIN = (64, 64), 4.0


class Units(NamedTuple):
    """The way from the environment's units to those of the networks and back, as pure functions.

    :param causes: (inputs,) 1 for those that act on the plant. The others only reach the reward.
    :param change_std: It is 0, as ``change_mean`` is, for the columns that the model leaves as they are.
    :param endings: (3,) what turns a logit on balanced batches into the true one, and the least and the most that one pays.
    """

    inputs: Standardization
    causes: Tensor
    change_mean: Tensor
    change_std: Tensor
    reward_mean: Tensor
    reward_std: Tensor
    endings: Tensor

    def scale(self, state: Tensor, action: Tensor) -> Tensor:
        return self.inputs(th.cat([state, action], dim=1))

    def scale_states(self, state: Tensor) -> Tensor:
        return Standardization(*[part[: state.shape[1]] for part in self.inputs])(state)

    def scale_changes(self, state: Tensor, next_state: Tensor) -> Tensor:
        n, moves = len(self.change_std), self.change_std > 0
        return (next_state[:, :n] - state[:, :n] - self.change_mean) * th.where(moves, 1 / self.change_std, 0.0)

    def scale_steps(self, steps: Transitions) -> tuple[Tensor, Tensor]:
        """The inputs and the targets of the dynamics."""
        return self.scale(steps.obs, steps.action) * self.causes, self.scale_changes(steps.obs, steps.next_obs)


class Outcomes(NamedTuple):
    """The networks of the reward and of the endings, as pure functions."""

    function: MLPFunction
    of_reward: list[Tensor]
    of_endings: list[Tensor]

    def reward(self, units: Units, state: Tensor, action: Tensor, next_state: Tensor) -> Tensor:
        """(batch,) the scaled reward of steps that do not terminate."""
        changes = units.scale_changes(state, next_state).clamp(-INPUT_LIMIT, INPUT_LIMIT)
        return self.function(self.of_reward, th.cat([units.scale(state, action), changes], dim=1))[0, :, 0]

    def ending(self, units: Units, next_state: Tensor) -> tuple[Tensor, Tensor]:
        """(batch,) the logits of terminating, on balanced batches, and of where its pay lies within its range."""
        logit, pay = MLPFunction(F.silu)(self.of_endings, units.scale_states(next_state))[0].unbind(1)
        return LOGIT_GAIN * logit, pay


class WorldModel(nn.Module):
    """Maps a state and an action to the change of the observation, and then a whole step to its reward and its ending.

    :param normalize_inputs: Standardise each input by the data, or not, or divide it by the fixed scale in this list.
    :param normalize_targets: The same for the change of each observation, and the reward.
    :param kwargs: Arguments of ``Ensemble`` or ``SparseGP``.
    """

    temperature: Tensor
    # A sample of real states, and (2, observations) the least and the most that was seen.
    visited: Tensor
    seen: Tensor
    # The least and the most that a step paid without terminating, the mean of the best tenth, and ``Units.endings``.
    reward_range: Tensor
    good_reward: Tensor
    endings: Tensor
    # For each observation: whether it is set from outside, whether it acts on the others, and whether it seldom changes.
    is_exogenous: Tensor
    is_cause: Tensor
    is_held: Tensor
    # Errors on held-out steps, in the observations' units, and the scaled limit of a usual one, the reward's included.
    held_out_errors: Tensor
    usual_error: Tensor
    # (2, steps, observations) the largest held-out RMS error up to so many steps ahead, and that of the linear part alone.
    errors_ahead: Tensor
    # The epistemic deviations that a tenth and a hundredth of the data exceed.
    familiar: Tensor
    trusted: Tensor
    # A regression of the data's actions on its scaled states and a constant, and the deviation that this leaves.
    action_fit: Tensor
    action_spread: Tensor

    def __init__(
        self,
        window: Window,
        model_type: str,
        normalize_inputs: bool | Sequence[float] = True,
        normalize_targets: bool | Sequence[float] = True,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        n, n_inputs = window.obs_size, window.size + window.action_size
        _check_scales("normalize_inputs", normalize_inputs, n + window.action_size)
        _check_scales("normalize_targets", normalize_targets, n + 1)
        if not isinstance(normalize_inputs, bool):
            of_obs, of_actions = th.tensor(normalize_inputs, dtype=th.float32).split([n, window.action_size])
            normalize_inputs = th.cat([window.spread(of_obs, of_obs, of_actions, 1.0), of_actions]).tolist()
        # The fits so far, and the steps of the last one that had all its data.
        self.window, self.n_fits, self.n_fitted_on = window, 0, 0
        self.dynamics = make_dynamics(model_type, n_inputs, n, kwargs)
        function, width = MLPFunction(F.silu, layer_norm=True, epsilon=1.0), default_width(n + window.action_size)
        self.reward_network = StackedMLP(1, [n_inputs + n, width, width, 1], function, UNIT_GAIN, head_share=0.1)
        self.ending_network = StackedMLP(1, [window.size, *ENDING_ARCH, 2], MLPFunction(F.silu), UNIT_GAIN, head_share=0.1)
        self.input_scaler, self.target_scaler = Scaler(n_inputs, normalize_inputs), Scaler(n + 1, normalize_targets)
        buffers = {
            **dict.fromkeys(("is_exogenous", "is_held"), th.zeros(n, dtype=th.bool)),
            **dict.fromkeys(("familiar", "trusted"), th.ones(n)),
            "temperature": th.ones(()),
            "visited": th.zeros(N_VISITED, window.size),
            "seen": th.zeros(2, n),
            "reward_range": th.zeros(2),
            "good_reward": th.zeros(()),
            "endings": th.tensor([-th.inf, 0, 0]),
            "is_cause": th.ones(n, dtype=th.bool),
            "held_out_errors": th.zeros(N_VISITED, n),
            "errors_ahead": th.zeros(2, N_AHEAD, n),
            "usual_error": th.full((n + 1,), th.inf),
            "action_fit": th.zeros(window.size + 1, window.action_size),
            "action_spread": th.ones(window.action_size),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value.clone())

    def get_extra_state(self) -> dict[str, Any]:
        return {"window": list(self.window), "n_fits": self.n_fits, "n_fitted_on": self.n_fitted_on}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.n_fits, self.n_fitted_on = state["n_fits"], state["n_fitted_on"]

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Also that of a model with a shorter window."""
        old = Window(*state_dict["_extra_state"]["window"])
        weights = state_dict if old.size == self.window.size else widened(state_dict, self.state_dict(), old, self.window)
        return super().load_state_dict(weights, strict, assign)

    def units(self) -> Units:
        window, targets, is_cause = self.window, self.target_scaler, self.is_cause.float()
        causes = F.pad(window.spread(is_cause, is_cause, 1.0, 1.0), (0, window.action_size), value=1.0)
        inputs, std = self.input_scaler.frozen(INPUT_LIMIT if self.input_scaler.follows_data else th.inf), targets.std
        # What has never varied is predicted exactly, since an error in it would have no scale to be small against.
        change_std = std[:-1] * (targets.varies[:-1] & ~self.is_exogenous)
        return Units(
            inputs, causes, targets.mean[:-1] * ~self.is_exogenous, change_std, targets.mean[-1], std[-1], self.endings
        )

    def predictor(self) -> Predictor:
        return self.dynamics.predictor().trusted()

    def outcomes(self, bfloat16: bool = False) -> Outcomes:
        function = self.reward_network.function._replace(bfloat16=bfloat16)
        return Outcomes(function, self.reward_network.detached(), self.ending_network.detached())

    def rescale(self, steps: Transitions, has_all_data: bool) -> None:
        """Take the scales from these steps. Unless they are all the data, only those of the reward follow them."""
        n, has_ended = self.window.obs_size, steps.terminated > 0
        # What a termination pays says nothing of the other rewards' size.
        rewards, pays = steps.reward if has_ended.all() else steps.reward[~has_ended], steps.reward[has_ended]
        usual, scaler = losses.trimmed(rewards), self.target_scaler
        if has_all_data:
            filled = self.window.is_filled(steps.obs)
            self.input_scaler.fit(th.cat([steps.obs, steps.action], dim=1)[filled])
            self.window.leave_unscaled(self.input_scaler)
            scaler.fit(F.pad((steps.next_obs - steps.obs)[filled, :n], (0, 1)))
            self.seen.copy_(th.stack(th.cat([steps.obs[:, :n], steps.next_obs[:, :n]]).aminmax(dim=0)))
        if scaler.follows_data:
            scaler.variance[-1], scaler.mean[-1] = th.var_mean(usual, correction=0)
        self.reward_range.copy_(th.stack(rewards.aminmax()))
        self.good_reward.copy_(usual.topk(len(usual) // 10 + 1).values.mean())
        if len(pays) > 0:
            # Of 1 / ENDING_PERIOD + p · (1 − 1 / ENDING_PERIOD) against (1 − p) · (1 − 1 / ENDING_PERIOD), to p against 1 − p.
            odds = -math.log1p(len(has_ended) / ((ENDING_PERIOD - 1) * len(pays)))
            self.endings.copy_(th.stack([pays.new_tensor(odds), *pays.aminmax()]))

    def recentre(self, steps: Transitions) -> None:
        """Take the mean error on these steps into the mean change, which is the only constant that the linear part has."""
        self.target_scaler.mean[:-1] += self.units().change_std * self.assess(steps)[1][:, :-1].mean(0)

    @th.no_grad()
    def predict(self, state: Tensor, action: Tensor) -> losses.Moments:
        """One step of the whole model, in scaled units."""
        units = self.units()
        return self.predictor()(units.scale(state, action) * units.causes)

    def usual_noise(self) -> Tensor:
        """(observations,) the mean deviation of the predicted noise, in scaled units."""
        return self.predict(self.visited, self.usual_action(self.visited)).aleatoric_std.mean(0)

    def usual_action(self, state: Tensor) -> Tensor:
        """What the data's actions lie around in these states."""
        return F.pad(self.units().scale_states(state), (0, 1), value=1.0) @ self.action_fit

    def usual_steps(self, actions: Actions, generator: th.Generator | None = None) -> Transitions:
        """The model's own steps from the ``visited`` states, under actions like the data's, without noise and rewards."""
        state, units = self.visited, self.units()
        spread = self.action_spread * th.randn(len(state), self.window.action_size, generator=generator).to(state)
        action = actions.nearest((self.usual_action(state) + spread).clamp(-1, 1))
        next_obs = state[:, : self.window.obs_size] + units.change_mean + units.change_std * self.predict(state, action).mean
        return Transitions(state, action, 0 * state[:, 0], self.window.shift(state, action, next_obs), 0 * state[:, 0])

    @th.no_grad()
    def assess(self, steps: Transitions) -> tuple[losses.Moments, Tensor]:
        """The predictions for real steps, and the (n, observations + 1) scaled errors of those and of the reward."""
        units, predicted = self.units(), self.predict(steps.obs, steps.action)
        errors = (units.scale_changes(steps.obs, steps.next_obs) - predicted.mean) * (units.change_std > 0)
        guess = self.outcomes().reward(units, steps.obs, steps.action, steps.next_obs)
        missed = ((steps.reward - units.reward_mean) / units.reward_std - guess) * (1 - steps.terminated)
        return predicted, th.cat([errors, missed[:, None]], dim=1)


def default_width(size: int) -> int:
    """Of the hidden layers, for a task with so many observations and actions."""
    return min(64 * math.ceil((size / 5) ** (1 / 3)), 256)


def ensemble_kwargs(size: int, given: dict[str, Any]) -> dict[str, Any]:
    """``given``, completed. Every member is an elite, unless the user says otherwise."""
    n_members = given.get("n_members", 7 if "n_elites" in given else 4)
    return {"n_members": n_members, "n_elites": n_members, "net_arch": [default_width(size) * 5 // 4] * 3} | given


def _check_scales(name: str, setting: Any, size: int) -> None:
    if not isinstance(setting, bool) and (not isinstance(setting, list | tuple) or len(setting) != size or min(setting) <= 0):
        raise ValueError(f"{name} must be True, False or a list of {size} positive scales, got {setting!r}")


def make_dynamics(model_type: str, n_inputs: int, n_outputs: int, kwargs: dict[str, Any]) -> Dynamics:
    refuse_unknown([model_type], MODEL_TYPES, "model_type")
    given: dict[str, Any] = {"n_inputs": n_inputs, "n_outputs": n_outputs}
    if model_type == "gp":
        from sb3_ext.world.gp import SparseGP

        cls: type[Dynamics] = SparseGP
    else:
        cls, given["kind"] = Ensemble, model_type
    known = constructor_parameters(cls).keys() - given.keys() | {"normalize_inputs", "normalize_targets"}
    refuse_unknown(kwargs, known, f"model_kwargs for model_type={model_type!r}")
    return cls(**given, **kwargs)
