"""A neural network ensemble as the dynamics model."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch as th
from torch import Tensor, nn

from sb3_ext.common.arguments import require_between, require_booleans, require_integers
from sb3_ext.hmbsac.model import losses
from sb3_ext.hmbsac.model.dynamics import Dataset, Dynamics, Predictor
from sb3_ext.offpolicy.compiler import eagerly
from sb3_ext.offpolicy.networks import MLPFunction, StackedMLP, make_activation

PRIOR_ARCH = (64, 64)
PRIOR_GAIN = 3.0
# What counts as an outlier follows the noise, which must therefore be learned within the first fits.
NOISE_SPEEDUP = 10.0
PRIOR_FUNCTION = MLPFunction(th.sin)


class Members(NamedTuple):
    """Some members of an ensemble as a pure function, which the compiler can trace."""

    function: MLPFunction
    kind: str
    prior_scale: float
    weights: list[Tensor]
    log_variance: list[Tensor]
    priors: list[Tensor]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Members":
        return Members(*self[:3], *([change(tensor) for tensor in part] for part in self[3:]))

    def take(self, members: Tensor | slice) -> "Members":
        return self.map(lambda tensor: tensor[members])

    def outputs(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Means and log-variances, each (members, batch, outputs). A deterministic ensemble has no variances."""
        mean, log_variance = self.function(self.weights, inputs), None
        if self.kind == "heteroscedastic":
            mean, log_variance = mean.chunk(2, dim=-1)
        elif self.kind == "homoscedastic":
            log_variance = self.log_variance[0]
        if self.prior_scale > 0:
            mean = mean + self.prior_scale * PRIOR_FUNCTION(self.priors, inputs)
        return mean, None if log_variance is None else losses.bound_log_variance(log_variance).expand_as(mean)

    def __call__(self, inputs: Tensor) -> losses.Moments:
        means, log_variances = self.outputs(inputs)
        return losses.ensemble_moments(means, th.zeros_like(means) if log_variances is None else log_variances.exp())


def _loss(members: Members, inputs: Tensor, targets: Tensor, robust: bool) -> Tensor:
    mean, log_variance = members.outputs(inputs)
    learned, loss = (..., slice(targets.shape[-1])), losses.robust_loss if robust else losses.regression_loss
    return loss(mean[learned], None if log_variance is None else log_variance[learned], targets)


class Ensemble(Dynamics):
    """
    :param kind: What a member says of the noise: a variance per input, a variance per output, or nothing.
    :param n_members: Networks trained.
    :param n_elites: The best of them on the holdout. Only these predict.
    :param net_arch: Hidden layer widths of a member.
    :param activation_fn: A module class, or "relu", "gelu", "silu" or "tanh".
    :param prior_scale: Each member is added to a frozen random network of its own, times this (Osband et al. 2018).
        Training cancels it only near the data, so the members disagree everywhere else. 0 leaves it out.
    :param weight_decay: Weight of a Gaussian prior on the members' weights.
    :param layer_norm: Normalise the hidden layers, which smooths the gradients that pass through the model.
    :param robust: Fit by a loss that a rare jump, such as that of a setpoint, cannot pull far.
    """

    default_learning_rate = 1e-3
    n_elites: int
    elites: Tensor

    def __init__(
        self,
        n_inputs: int,
        n_outputs: int,
        kind: Literal["heteroscedastic", "homoscedastic", "deterministic"],
        n_members: int = 7,
        n_elites: int = 5,
        net_arch: Sequence[int] = (128, 128),
        activation_fn: type[nn.Module] | str = nn.SiLU,
        prior_scale: float = 0.1,
        weight_decay: float = 0.0,
        layer_norm: bool = False,
        robust: bool = False,
    ) -> None:
        super().__init__()
        self.kind = kind
        self.has_noise = kind != "deterministic"
        self.n_members = n_members
        self.n_elites = n_elites
        self.prior_scale = prior_scale
        self.weight_decay = weight_decay
        self.layer_norm = layer_norm
        self.robust = robust
        require_booleans(self, "layer_norm", "robust")
        require_integers(self, 1, "n_members", "n_elites")
        require_between("n_elites", n_elites, 1, n_members)
        require_between("prior_scale", prior_scale, 0, th.inf)
        require_between("weight_decay", weight_decay, 0, th.inf)

        n_heads = 2 if kind == "heteroscedastic" else 1
        function = MLPFunction(make_activation(activation_fn), layer_norm)
        self.members = StackedMLP(n_members, [n_inputs, *net_arch, n_heads * n_outputs], function)
        if kind == "homoscedastic":
            self.log_variance = nn.Parameter(th.full((n_members, 1, n_outputs), -2.0 / (NOISE_SPEEDUP if robust else 1)))
        if prior_scale > 0:
            self.priors = StackedMLP(n_members, [n_inputs, *PRIOR_ARCH, n_outputs], PRIOR_FUNCTION, PRIOR_GAIN)
            self.priors.requires_grad_(False)
        self.register_buffer("elites", th.arange(n_elites))

    def _all_members(self) -> Members:
        log_variance: list[Tensor] = (
            [self.log_variance * (NOISE_SPEEDUP if self.robust else 1)] if self.kind == "homoscedastic" else []
        )
        priors: list[Tensor] = list(self.priors.parameters()) if self.prior_scale > 0 else []
        return Members(
            self.members.function, self.kind, self.prior_scale, list(self.members.parameters()), log_variance, priors
        )

    def forward(self, inputs: Tensor, members: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """``Members.outputs`` of every member, or only of those whose indices are in ``members``."""
        everyone = self._all_members()
        return (everyone if members is None else everyone.take(members)).outputs(inputs)

    def predictors(self) -> tuple[Predictor, list[Predictor]]:
        elites = self._all_members().map(Tensor.detach)
        if self.n_elites < self.n_members:
            elites = elites.take(self.elites)
        # mypy does not see that a tuple can be called.
        return elites, [elites.take(slice(i, i + 1)) for i in range(self.n_elites)]  # type: ignore[return-value,misc]

    def minibatch_loss(self, data: Dataset, batch_size: int, run: Callable[..., Any] = eagerly) -> Tensor:
        rows = th.randint(len(data.inputs), (self.n_members, batch_size), device=data.inputs.device)
        return run(_loss, self._all_members(), data.inputs[rows], data.targets[rows], self.robust)

    def unit_errors(self, data: Dataset) -> Tensor:
        mean, _ = self(data.inputs)
        return (mean[..., : data.targets.shape[1]] - data.targets).square().mean((1, 2))

    def after_fit(self, errors: Tensor) -> None:
        self.elites.copy_(errors.argsort()[: self.n_elites])

    def predict(self, inputs: Tensor, random_member: bool = False) -> losses.Moments:
        means, log_variances = self(inputs, self.elites)
        variances = th.zeros_like(means) if log_variances is None else log_variances.exp()
        moments = losses.ensemble_moments(means, variances)
        if not random_member:
            return moments
        chosen = th.randint(self.n_elites, (len(inputs),), device=inputs.device), th.arange(len(inputs), device=inputs.device)
        return losses.Moments(means[chosen], moments.epistemic_std, variances[chosen].sqrt())
