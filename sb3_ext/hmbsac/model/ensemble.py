"""A neural network ensemble as the dynamics model."""

from collections.abc import Sequence
from typing import Literal

import torch as th
from torch import Tensor, nn

from sb3_ext.common.arguments import require_between, require_integers
from sb3_ext.hmbsac.model import losses
from sb3_ext.hmbsac.model.dynamics import Dataset, Dynamics
from sb3_ext.offpolicy.networks import MLPFunction, StackedMLP, make_activation

PRIOR_ARCH = (64, 64)
PRIOR_GAIN = 3.0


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
    ) -> None:
        super().__init__()
        self.kind = kind
        self.has_noise = kind != "deterministic"
        self.n_members = n_members
        self.n_elites = n_elites
        self.prior_scale = prior_scale
        self.weight_decay = weight_decay
        require_integers(self, 1, "n_members", "n_elites")
        require_between("n_elites", n_elites, 1, n_members)
        require_between("prior_scale", prior_scale, 0, th.inf)
        require_between("weight_decay", weight_decay, 0, th.inf)

        n_heads = 2 if kind == "heteroscedastic" else 1
        function = MLPFunction(make_activation(activation_fn))
        self.members = StackedMLP(n_members, [n_inputs, *net_arch, n_heads * n_outputs], function)
        if kind == "homoscedastic":
            self.log_variance = nn.Parameter(th.full((n_members, 1, n_outputs), -2.0))
        if prior_scale > 0:
            self.priors = StackedMLP(n_members, [n_inputs, *PRIOR_ARCH, n_outputs], MLPFunction(th.sin), PRIOR_GAIN)
            self.priors.requires_grad_(False)
        self.register_buffer("elites", th.arange(n_elites))

    def forward(self, inputs: Tensor, members: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Means and log-variances, each (members, batch, outputs). A deterministic ensemble has no variances."""
        mean, log_variance = self.members(inputs, members), None
        if self.kind == "heteroscedastic":
            mean, log_variance = mean.chunk(2, dim=-1)
        elif self.kind == "homoscedastic":
            log_variance = (self.log_variance if members is None else self.log_variance[members]).expand_as(mean)
        if self.prior_scale > 0:
            mean = mean + self.prior_scale * self.priors(inputs, members)
        return mean, None if log_variance is None else losses.bound_log_variance(log_variance)

    def minibatch_loss(self, data: Dataset, batch_size: int) -> Tensor:
        rows = th.randint(len(data.inputs), (self.n_members, batch_size), device=data.inputs.device)
        mean, log_variance = self(data.inputs[rows])
        learned = ..., slice(data.targets.shape[1])
        return losses.regression_loss(
            mean[learned], None if log_variance is None else log_variance[learned], data.targets[rows]
        )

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
