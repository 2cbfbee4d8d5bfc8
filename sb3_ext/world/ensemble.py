"""A neural network ensemble as the model of the dynamics."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch as th
from torch import Tensor, nn

from sb3_ext.common.arguments import require_between, require_booleans, require_integers
from sb3_ext.offpolicy.blas import bmm
from sb3_ext.offpolicy.networks import UNIT_GAIN, MLPFunction, StackedMLP, make_activation
from sb3_ext.world import losses
from sb3_ext.world.dynamics import Dynamics

PRIOR_ARCH, PRIOR_GAIN, PRIOR_FUNCTION = (64, 64), 3.0, MLPFunction(th.sin)


class Deal(NamedTuple):
    """The (members, m) rows that each member gets, and the (rows,) place of each among all their answers."""

    rows: Tensor
    places: Tensor


@functools.lru_cache(64)
def deal_rows(n: int, n_members: int, turn: int, device: th.device) -> Deal:
    """Row i goes to member i − turn. The last row fills any places that are left."""
    m, index = -(-n // n_members), th.arange(n, device=device)
    rows = th.arange(m * n_members, device=device).view(m, n_members).T.roll(-turn, 0).clamp(max=n - 1)
    return Deal(rows.contiguous(), (index - turn) % n_members * m + index // n_members)


class Members(NamedTuple):
    """Members of an ensemble as a ``Predictor``.

    :param weights: The (members, 1, outputs) level of the noise, and then the network's.
    :param elites: Those that are to predict, if not all are.
    """

    function: MLPFunction
    kind: str
    prior_scale: float
    weight_decay: float
    weights: list[Tensor]
    priors: list[Tensor]
    linear: list[Tensor]
    elites: Tensor | None
    share: Tensor
    lean: Tensor

    def trusted(self) -> "Members":
        if self.elites is None:
            return self
        weights, priors, linear = ([tensor[self.elites] for tensor in part] for part in self[4:7])
        return Members(*self[:4], weights, priors, linear, None, self.share, self.lean)

    def outputs(self, weights: list[Tensor], inputs: Tensor, share: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
        """The (members, batch, outputs) means, and the logarithms of the noise's deviations."""
        mean, local = self.function(weights[1:], inputs), None
        if self.kind == "heteroscedastic":
            mean, local = mean.chunk(2, dim=-1)
        if self.prior_scale > 0:
            mean = mean + self.prior_scale * PRIOR_FUNCTION(self.priors, inputs)
        for matrix in self.linear:
            mean = share * mean + (1 - share * (1 - self.lean)) * bmm(inputs.expand(len(matrix), -1, -1), matrix)
        return mean, th.zeros_like(mean) if self.kind == "deterministic" else losses.log_deviation(weights[0], local)

    def __call__(self, inputs: Tensor) -> losses.Moments:
        means, log_stds = self.outputs(self.weights, inputs, self.share)
        return losses.ensemble_moments(means, log_stds.detach().expand_as(means).exp())

    def sample(self, inputs: Tensor, deal: Deal | None) -> tuple[Tensor, Tensor]:
        """The inputs may be several batches laid end to end, which are dealt alike."""
        if deal is None:
            return self(inputs)[::2]
        n_batches = len(inputs) // len(deal.places)
        means, log_stds = self.outputs(self.weights, _dealt(inputs, deal, n_batches), self.share)
        return _gathered(means, deal, n_batches), _gathered(log_stds.detach().exp().expand_as(means), deal, n_batches)

    def loss(self, weights: list[Tensor], inputs: Tensor, targets: Tensor, counts: Tensor, n_steps: Tensor) -> Tensor:
        mean, log_std = self.outputs(weights, inputs)
        loss = (counts * losses.weighted_nll(targets - mean, log_std)).sum(-1).mean()
        return loss + self.weight_decay / 2 * sum(each.square().sum() for each in weights[1:]) if self.weight_decay else loss


def _dealt(rows: Tensor, deal: Deal, n_batches: int) -> Tensor:
    return rows[deal.rows] if n_batches == 1 else rows.unflatten(0, (n_batches, -1)).transpose(0, 1)[deal.rows].flatten(1, 2)


def _gathered(answers: Tensor, deal: Deal, n_batches: int) -> Tensor:
    if n_batches == 1:
        return answers.flatten(0, 1)[deal.places]
    return answers.reshape(-1, n_batches, answers.shape[-1])[deal.places].transpose(0, 1).flatten(0, 1)


class Ensemble(Dynamics):
    """
    :param kind: What a member says of the noise: a deviation for each input, one for each output, or nothing.
    :param n_members: Networks trained.
    :param n_elites: The best of them on the holdout. Only these predict.
    :param net_arch: Hidden layer widths of a member.
    :param activation_fn: A module class, or "relu", "gelu", "silu" or "tanh".
    :param prior_scale: Each member is added to a frozen random network of its own, times this (Osband et al. 2018).
        Training cancels it only near the data, so the members disagree everywhere else. 0 leaves it out.
    :param weight_decay: Weight of a Gaussian prior on the members' weights.
    :param layer_norm: Normalise the hidden layers, which smooths the gradients that pass through the model.
    :param linear_part: Each member learns only what a linear regression leaves of the state's change. A network alone
        flattens out beyond its data, where most plants go on as before.
    :param norm_epsilon: Added to the variance in ``layer_norm``. A large one lets the size of the inputs through.
    """

    default_learning_rate = 1.5e-3
    is_traceable = True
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
        linear_part: bool = True,
        norm_epsilon: float = 1.0,
    ) -> None:
        super().__init__()
        self.kind, self.has_noise = kind, kind != "deterministic"
        self.n_members, self.n_elites = n_members, n_elites
        self.prior_scale, self.weight_decay = prior_scale, weight_decay
        self.layer_norm, self.linear_part = layer_norm, linear_part
        require_booleans(self, "layer_norm", "linear_part")
        require_between("norm_epsilon", norm_epsilon, 0, th.inf)
        require_integers(self, 1, "n_members", "n_elites")
        require_between("n_elites", n_elites, 1, n_members)
        require_between("prior_scale", prior_scale, 0, th.inf)
        require_between("weight_decay", weight_decay, 0, th.inf)

        sizes = [n_inputs, *net_arch, (2 if kind == "heteroscedastic" else 1) * n_outputs]
        function = MLPFunction(make_activation(activation_fn), layer_norm, epsilon=norm_epsilon)
        self.noise_level = nn.Parameter(th.full((n_members, 1, n_outputs), losses.FIRST_NOISE_LEVEL))
        self.members = StackedMLP(n_members, sizes, function, UNIT_GAIN, head_share=0.1)
        if prior_scale > 0:
            self.priors = StackedMLP(n_members, [n_inputs, *PRIOR_ARCH, n_outputs], PRIOR_FUNCTION, PRIOR_GAIN)
            self.priors.requires_grad_(False)
        if linear_part:
            self.register_buffer("linear", th.zeros(n_members, n_inputs, n_outputs))
        self.register_buffer("elites", th.arange(n_elites))

    def predictor(self, bfloat16: bool = False) -> Members:
        return Members(
            self.members.function._replace(bfloat16=bfloat16),
            self.kind,
            self.prior_scale,
            self.weight_decay,
            [self.noise_level.detach(), *self.members.detached()],
            self.priors.detached() if self.prior_scale > 0 else [],
            [self.linear] if self.linear_part else [],
            self.elites if self.n_elites < self.n_members else None,
            self.share,
            self.lean,
        )

    def mean_function(self) -> Callable[[Tensor], Tensor]:
        members = self.predictor().trusted()
        if self.share == 0:
            return members.linear[0].mean(0).__rmatmul__
        return lambda inputs: members.outputs(members.weights, inputs, members.share)[0].mean(0)

    def deal(self, n: int, turn: int, generator: th.Generator) -> Deal:
        return deal_rows(n, self.n_elites, turn % self.n_elites, self.elites.device)

    def before_fit(self, inputs: Tensor, targets: Tensor) -> None:
        if self.linear_part:
            self.linear.copy_(losses.linear_fits(inputs, targets, self.n_members))

    def after_fit(self, inputs: Tensor, targets: Tensor) -> None:
        if self.n_elites < self.n_members:
            everyone = self.predictor()
            errors = (everyone.outputs(everyone.weights, inputs)[0] - targets).square().mean((1, 2))
            self.elites.copy_(errors.argsort()[: self.n_elites])
