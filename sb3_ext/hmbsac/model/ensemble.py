"""A neural network ensemble as the dynamics model."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch as th
from torch import Tensor, nn

from sb3_ext.common.arguments import require_between, require_booleans, require_integers
from sb3_ext.hmbsac.model import losses
from sb3_ext.hmbsac.model.dynamics import Dataset, Dynamics, Predictor
from sb3_ext.offpolicy.blas import bmm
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
    linear: list[Tensor]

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
        mean = self._with_fixed_parts(mean, inputs)
        return mean, None if log_variance is None else losses.bound_log_variance(log_variance).expand_as(mean)

    def _with_fixed_parts(self, means: Tensor, inputs: Tensor) -> Tensor:
        for matrix in self.linear:
            means = means + bmm(inputs.expand(len(matrix), -1, -1), matrix)
        return means + self.prior_scale * PRIOR_FUNCTION(self.priors, inputs) if self.prior_scale > 0 else means

    def __call__(self, inputs: Tensor) -> losses.Moments:
        means, log_variances = self.outputs(inputs)
        return losses.ensemble_moments(means, th.zeros_like(means) if log_variances is None else log_variances.exp())

    def means(self, inputs: Tensor) -> Tensor:
        means = self.function(self.weights, inputs)
        return self._with_fixed_parts(means.chunk(2, dim=-1)[0] if self.kind == "heteroscedastic" else means, inputs)

    def mean(self, inputs: Tensor) -> Tensor:
        means = self.means(inputs)
        return means[0] if len(means) == 1 else means.mean(0)

    def epistemic_std(self, inputs: Tensor) -> Tensor:
        return losses.spread(self.means(inputs))


class Assigned(NamedTuple):
    """Predicts each row of a batch, or of several batches laid end to end, by a member of its own."""

    members: Members
    choice: Tensor

    def mean(self, inputs: Tensor) -> Tensor:
        rows = th.arange(len(inputs), device=inputs.device)
        return self.members.means(inputs)[self.choice[rows % len(self.choice)], rows]

    def epistemic_std(self, inputs: Tensor) -> Tensor:
        return self.members.epistemic_std(inputs)

    def __call__(self, inputs: Tensor) -> losses.Moments:
        return self.members(inputs)._replace(mean=self.mean(inputs))


def _loss(members: Members, batch: Dataset, robust: Tensor) -> Tensor:
    mean, log_variance = members.outputs(batch.inputs)
    return losses.regression_loss(batch.errors(mean), log_variance, robust)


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
    :param robust: Fit the state by a loss that a rare large error, such as that of an impact, cannot pull far.
    :param linear_part: Each member learns only what a linear regression leaves of the state's change. A network alone
        flattens out beyond its data, where most plants go on as before.
    :param norm_epsilon: Added to the variance in ``layer_norm``. A large one lets the size of the inputs through.
    """

    default_learning_rate = 2e-3
    n_elites: int
    elites: Tensor
    linear: Tensor

    def __init__(
        self,
        n_inputs: int,
        n_outputs: int,
        kind: Literal["heteroscedastic", "homoscedastic", "deterministic"],
        n_members: int,
        n_elites: int,
        net_arch: Sequence[int],
        activation_fn: type[nn.Module] | str = nn.SiLU,
        prior_scale: float = 0.0,
        weight_decay: float = 0.0,
        layer_norm: bool = True,
        robust: bool = True,
        linear_part: bool = True,
        norm_epsilon: float = 1.0,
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
        self.linear_part = linear_part
        require_booleans(self, "layer_norm", "robust", "linear_part")
        require_between("norm_epsilon", norm_epsilon, 0, th.inf)
        require_integers(self, 1, "n_members", "n_elites")
        require_between("n_elites", n_elites, 1, n_members)
        require_between("prior_scale", prior_scale, 0, th.inf)
        require_between("weight_decay", weight_decay, 0, th.inf)

        n_heads = 2 if kind == "heteroscedastic" else 1
        function = MLPFunction(make_activation(activation_fn), layer_norm, epsilon=norm_epsilon)
        self.members = StackedMLP(n_members, [n_inputs, *net_arch, n_heads * n_outputs], function)
        if kind == "homoscedastic":
            self.log_variance = nn.Parameter(th.full((n_members, 1, n_outputs), -2.0 / (NOISE_SPEEDUP if robust else 1)))
        if prior_scale > 0:
            self.priors = StackedMLP(n_members, [n_inputs, *PRIOR_ARCH, n_outputs], PRIOR_FUNCTION, PRIOR_GAIN)
            self.priors.requires_grad_(False)
        if linear_part:
            self.register_buffer("linear", th.zeros(n_members, n_inputs, n_outputs))
        self.register_buffer("elites", th.arange(n_elites))

    def _all_members(self, bfloat16: bool = False) -> Members:
        log_variance: list[Tensor] = (
            [self.log_variance * (NOISE_SPEEDUP if self.robust else 1)] if self.kind == "homoscedastic" else []
        )
        priors: list[Tensor] = list(self.priors.parameters()) if self.prior_scale > 0 else []
        function = self.members.function._replace(bfloat16=bfloat16)
        linear = [self.linear] if self.linear_part else []
        return Members(function, self.kind, self.prior_scale, list(self.members.parameters()), log_variance, priors, linear)

    def _elites(self, bfloat16: bool = False) -> Members:
        everyone = self._all_members(bfloat16).map(Tensor.detach)
        return everyone.take(self.elites) if self.n_elites < self.n_members else everyone

    def whole(self, bfloat16: bool = False) -> Predictor:
        return self._elites(bfloat16)

    def alternatives(self, bfloat16: bool = False) -> list[Predictor]:
        elites = self._elites(bfloat16)
        return [elites.take(slice(i, i + 1)) for i in range(self.n_elites)]

    def particles(self, n: int, generator: th.Generator) -> Predictor:
        return Assigned(self._elites(), th.arange(n, device=self.elites.device) % self.n_elites)

    def minibatch_loss(self, data: Dataset, batch_size: int, run: Callable[..., Any], bfloat16: bool) -> Tensor:
        rows = th.randint(len(data.inputs), (self.n_members, batch_size), device=data.inputs.device)
        return run(_loss, self._all_members(bfloat16), data.take(rows), data.is_smooth & self.robust)

    def before_fit(self, data: Dataset) -> None:
        if self.linear_part:
            data = data.take(data.targets[:, 0].isfinite())
            self.linear[..., :-1] = losses.linear_fits(data.inputs, data.targets[:, :-1], self.n_members)

    def after_fit(self, holdout: Dataset) -> None:
        errors = holdout.errors(self._all_members().means(holdout.inputs)).square().nanmean((1, 2))
        self.elites.copy_(errors.argsort()[: self.n_elites])
