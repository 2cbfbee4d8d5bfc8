"""The learned environment: a dynamics model with its scalers, calibration and termination classifier."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch as th
from torch import Tensor, nn

from sb3_ext.common.arguments import constructor_parameters, refuse_unknown
from sb3_ext.hmbsac.model import dynamics, losses
from sb3_ext.hmbsac.model.ensemble import Ensemble
from sb3_ext.hmbsac.model.reward_code import RewardCode, SavedRewardCode
from sb3_ext.hmbsac.model.termination_model import TerminationModel
from sb3_ext.offpolicy.compiler import eagerly
from sb3_ext.offpolicy.scaler import Scaler, Standardization
from sb3_ext.offpolicy.transitions import Transitions

MODEL_TYPES = ("heteroscedastic", "homoscedastic", "deterministic", "gp")
MAX_HOLDOUT = 2048
N_REMEMBERED = 1024
# Scaled inputs are clipped to this, which bounds the prediction and so keeps a rollout that has strayed finite.
INPUT_LIMIT = 50.0
# The newest transitions' share of what a fit without early stopping trains on.
RECENT_SHARE = 1 / 8


class Units(NamedTuple):
    """The way from the environment's units to those of the dynamics model and back, as pure functions."""

    inputs: Standardization
    target_mean: Tensor
    target_std: Tensor
    temperature: Tensor
    terminal_bonus: Tensor
    reward_code: RewardCode | None

    def scale(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.inputs(th.cat([obs, action], dim=1))

    def reward(self, learned: Tensor) -> Tensor:
        """The reward of a step that does not terminate, from the last column of an unscaled prediction."""
        return learned if self.reward_code is None else self.reward_code.decode(learned)

    def has_cliff(self) -> bool:
        return self.reward_code is not None and self.reward_code.has_cliff()

    def ending_reward(self, next_obs: Tensor) -> Tensor:
        """(batch,) what is paid on top of that if the step terminates."""
        if self.reward_code is None:
            return self.terminal_bonus.expand(len(next_obs))
        return self.reward_code.ending_reward(next_obs, self.inputs.std[: next_obs.shape[1]])


class WorldModel(nn.Module):
    """Maps (s, a) to (s' - s, r), with s in the environment's units and a in [-1, 1].

    r leaves out what a termination pays. A network would smear such a jump over the states before the end, and the agent
    would linger there to be paid again and again. ``units`` turns r into a reward.

    :param normalize_inputs: Standardise each input by the data, or not, or divide it by the fixed scale in this list.
    :param normalize_targets: The same for each target, the reward included.
    :param auto_scale: Learn r in the form of a ``RewardCode``, and treat columns of any size alike.
    :param kwargs: Arguments of ``Ensemble`` or ``SparseGP``.
    """

    temperature: Tensor
    terminal_bonus: Tensor
    n_fits: Tensor
    n_fitted_on: Tensor
    visited: Tensor

    def __init__(
        self,
        obs_dim: int,
        action_dim: int,
        model_type: str,
        normalize_inputs: bool | Sequence[float] = True,
        normalize_targets: bool | Sequence[float] = True,
        auto_scale: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.reward_code = SavedRewardCode(obs_dim) if auto_scale else None
        self.dynamics = _make_dynamics(model_type, obs_dim + action_dim, obs_dim + 1, kwargs)
        self.input_scaler = Scaler(obs_dim + action_dim, normalize_inputs, "normalize_inputs", auto_scale)
        self.target_scaler = Scaler(obs_dim + 1, normalize_targets, "normalize_targets", auto_scale)
        self.termination = TerminationModel(obs_dim + action_dim)
        self.register_buffer("temperature", th.ones(()))
        self.register_buffer("terminal_bonus", th.zeros(()))
        self.register_buffer("n_fits", th.zeros((), dtype=th.int64))
        # The size of the last fit's data and a sample of its states, for a warm start without the replay buffer.
        self.register_buffer("n_fitted_on", th.zeros((), dtype=th.int64))
        self.register_buffer("visited", th.zeros(N_REMEMBERED, obs_dim))

    def units(self) -> Units:
        inputs = self.input_scaler.frozen(INPUT_LIMIT if self.input_scaler.running else th.inf)
        targets, code = self.target_scaler, None if self.reward_code is None else self.reward_code.frozen()
        # What has never varied is predicted exactly, since an error in it would have no scale to be small against.
        std = targets.std if code is None else targets.std * targets.varies
        return Units(inputs, targets.mean, std, self.temperature, self.terminal_bonus, code)

    def _inputs(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.units().scale(obs, action)

    def _targets(self, data: Transitions) -> Tensor:
        if self.reward_code is None:
            reward = data.reward - self.terminal_bonus * data.terminated
        else:
            reward = self.reward_code.frozen().encode(data.reward)
        return th.cat([data.next_obs - data.obs, reward[:, None]], dim=1)

    def _dataset(self, data: Transitions, learn_reward: bool) -> dynamics.Dataset:
        targets = self.target_scaler(self._targets(data))
        return dynamics.Dataset(self._inputs(data.obs, data.action), targets if learn_reward else targets[:, :-1])

    def observe(self, data: Transitions) -> None:
        """Add new transitions to the scalers."""
        self.input_scaler.update(th.cat([data.obs, data.action], dim=1))
        self.target_scaler.update(self._targets(data))

    def fit(
        self,
        optimizer: th.optim.Optimizer,
        train: Transitions,
        holdout: Transitions,
        *,
        max_steps: int,
        batch_size: int,
        patience: int | None,
        learn_reward: bool,
        calibrate: bool,
        recent: Transitions | None = None,
        run: Callable[..., Any] = eagerly,
        remember: bool = True,
    ) -> dict[str, float]:
        """Fit the dynamics and the temperature, and return the figures to log. Errors are in scaled units.

        :param patience: With None, the fit takes all its steps, and draws more often on ``recent`` and on rare large rewards.
        :param remember: Replace the remembered states with some of these.
        """
        train_set = self._dataset(train, learn_reward)
        holdout_set = dynamics.Dataset(*(part[:MAX_HOLDOUT] for part in self._dataset(holdout, learn_reward)))
        self.dynamics.before_fit(train_set, int(self.input_scaler.count))
        if patience is None:
            repeated = [train, train.take(losses.prize_rows(train.reward))]
            if recent is not None and len(recent.obs) > 0:
                rows = th.arange(round(RECENT_SHARE * len(train.obs)), device=recent.obs.device) % len(recent.obs)
                repeated.append(recent.take(rows))
            train_set = self._dataset(Transitions.join(*repeated), learn_reward)
            loss, n_steps = (
                dynamics.anneal(self.dynamics, optimizer, train_set, holdout_set, max_steps, batch_size, run),
                max_steps,
            )
        else:
            loss, n_steps = dynamics.fit(self.dynamics, optimizer, train_set, holdout_set, max_steps, batch_size, patience)
        self.n_fits += 1
        if remember:
            self.n_fitted_on.fill_(len(train.obs) + len(holdout.obs))
            self.visited.copy_(train.obs[th.linspace(0, len(train.obs) - 1, N_REMEMBERED).long()])

        with th.no_grad():
            prediction = self.dynamics.predict(holdout_set.inputs)
        learned = ..., slice(holdout_set.targets.shape[1])
        errors = holdout_set.targets - prediction.mean[learned]
        z_scores = (errors / prediction.total_std[learned].clamp(min=1e-12)).flatten()
        self.temperature.fill_(losses.fit_temperature(z_scores) if calibrate else 1.0)
        units = self.units()
        change = (prediction.mean * units.target_std + units.target_mean)[:, :-1]
        actual = (holdout.next_obs - holdout.obs)[:MAX_HOLDOUT]
        return {
            "loss": float(loss),
            "gradient_steps": n_steps,
            "holdout_error": float(errors.square().mean()),
            "error_vs_no_change": float(
                losses.error_against_no_change(change / self.target_scaler.std[:-1], actual / self.target_scaler.std[:-1])
            ),
            "disagreement": float(losses.disagreement(prediction.epistemic_std).mean()),
            "calibration": float(losses.calibration_score(z_scores / self.temperature)),
            "temperature": float(self.temperature),
        }

    def fit_terminal_bonus(self, data: Transitions) -> None:
        """Learn what a termination pays and, with ``auto_scale``, the range of the other rewards."""
        if self.reward_code is None:
            self.terminal_bonus.copy_(losses.terminal_bonus(data.reward, data.terminated))
        else:
            self.reward_code.fit(data)
            if self.target_scaler.running:
                # The code has changed, so the statistics of the earlier ones no longer apply.
                codes = self._targets(data)[:, -1]
                self.target_scaler.mean[-1], self.target_scaler.variance[-1] = codes.mean(), codes.var(correction=0)

    @th.no_grad()
    def epistemic_deviations(self, data: Transitions) -> Tensor:
        """(n, outputs), in scaled units."""
        return self.dynamics.predict(self._inputs(data.obs, data.action)).epistemic_std

    @th.no_grad()
    def errors(self, data: Transitions) -> Tensor:
        """(n, outputs) real minus predicted values, in the units of ``predict``."""
        return self._targets(data) - self.predict(data.obs, data.action).mean

    @th.no_grad()
    def z_scores(self, data: Transitions) -> Tensor:
        """(n, size) errors of the next state, in deviations of the predicted noise, for rollouts to draw their noise from."""
        prediction = self.predict(data.obs, data.action)
        parts = self._targets(data) - prediction.mean, prediction.aleatoric_std
        return losses.widened_z_scores(*((part / self.target_scaler.std)[:, :-1] for part in parts))

    def fit_termination(self, optimizer: th.optim.Optimizer, data: Transitions, n_steps: int, batch_size: int) -> None:
        self.termination.fit(optimizer, self._inputs(data.next_obs, data.action), data.terminated, n_steps, batch_size)

    def predict(self, obs: Tensor, action: Tensor, random_member: bool = False) -> losses.Moments:
        """The change of state, in the environment's units, then r. The temperature scales both deviations."""
        units = self.units()
        scaled = self.dynamics.predict(units.scale(obs, action), random_member)
        std = units.target_std
        spread = self.temperature * std
        return losses.Moments(
            scaled.mean * std + self.target_scaler.mean, scaled.epistemic_std * spread, scaled.aleatoric_std * spread
        )

    def terminates(self, action: Tensor, next_obs: Tensor) -> Tensor:
        return self.termination(self._inputs(next_obs, action))


def _make_dynamics(model_type: str, n_inputs: int, n_outputs: int, kwargs: dict[str, Any]) -> dynamics.Dynamics:
    refuse_unknown([model_type], MODEL_TYPES, "model_type")
    given: dict[str, Any] = {"n_inputs": n_inputs, "n_outputs": n_outputs}
    if model_type == "gp":
        from sb3_ext.hmbsac.model.gp import SparseGP

        cls: type[dynamics.Dynamics] = SparseGP
    else:
        cls, given["kind"] = Ensemble, model_type
    known = constructor_parameters(cls).keys() - given.keys() | {"normalize_inputs", "normalize_targets"}
    refuse_unknown(kwargs, known, f"model_kwargs for model_type={model_type!r}")
    return cls(**given, **kwargs)
