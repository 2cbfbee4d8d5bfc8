"""A sparse Gaussian process as the dynamics model. It needs the ``gp`` extra."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch as th
from torch import Tensor

from sb3_ext.common.arguments import require_integers
from sb3_ext.hmbsac.model.dynamics import Dataset, Dynamics, Predictor
from sb3_ext.hmbsac.model.losses import Moments

try:
    import gpytorch
except ModuleNotFoundError as error:
    raise ImportError('model_type="gp" needs GPyTorch: pip install "sb3-ext[gp]"') from error


class _IndependentGPs(gpytorch.models.ApproximateGP):
    def __init__(self, n_inputs: int, n_outputs: int, n_inducing: int) -> None:
        outputs = th.Size([n_outputs])
        values = gpytorch.variational.CholeskyVariationalDistribution(n_inducing, batch_shape=outputs)
        super().__init__(gpytorch.variational.VariationalStrategy(self, th.randn(n_outputs, n_inducing, n_inputs), values))
        self.mean = gpytorch.means.LinearMean(n_inputs, batch_shape=outputs)
        rbf = gpytorch.kernels.RBFKernel(ard_num_dims=n_inputs, batch_shape=outputs)
        self.kernel = gpytorch.kernels.ScaleKernel(rbf, batch_shape=outputs)
        # Scaled inputs lie about sqrt(n_inputs) apart.
        rbf.lengthscale = n_inputs**0.5
        for parameter in self.mean.parameters():
            th.nn.init.zeros_(parameter)

    def forward(self, inputs: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean(inputs), self.kernel(inputs))


class _Posterior(NamedTuple):
    """:param draw: (batch, outputs) epistemic deviations by which each row's mean is moved."""

    model: "SparseGP"
    draw: Tensor | None = None

    def __call__(self, inputs: Tensor) -> Moments:
        posterior = self.model.gp(inputs)
        mean, std, noise = posterior.mean.T, posterior.stddev.T, self.model.likelihood.noise.detach().sqrt().T
        draw = 0.0 if self.draw is None else self.draw.repeat(len(inputs) // len(self.draw), 1)
        return Moments(mean + draw * std, std, noise.expand(len(inputs), -1))

    def mean(self, inputs: Tensor) -> Tensor:
        return self(inputs).mean

    def epistemic_std(self, inputs: Tensor) -> Tensor:
        return self(inputs).epistemic_std


class SparseGP(Dynamics):
    """One variational GP per output (Hensman et al. 2013), with an RBF kernel on a linear mean.

    :param n_inducing: Inducing points per output. They set the cost, which does not grow with the data.
    """

    default_learning_rate = 4e-2

    def __init__(self, n_inputs: int, n_outputs: int, n_inducing: int = 64) -> None:
        super().__init__()
        self.n_inducing = n_inducing
        self.n_outputs = n_outputs
        require_integers(self, 1, "n_inducing")
        self.gp = _IndependentGPs(n_inputs, n_outputs, n_inducing)
        self.likelihood = gpytorch.likelihoods.GaussianLikelihood(batch_shape=th.Size([n_outputs]))
        self.likelihood.noise = 0.1
        self.eval()

    def before_fit(self, data: Dataset) -> None:
        strategy = self.gp.variational_strategy
        if not strategy.variational_params_initialized:
            points = data.inputs[th.randint(len(data.inputs), (self.n_inducing,))]
            # The jitter separates rows that were drawn twice.
            strategy.inducing_points.data.copy_(points + 0.1 * th.randn_like(points))

    def whole(self, bfloat16: bool = False) -> Predictor:
        return _Posterior(self)

    def alternatives(self, bfloat16: bool = False) -> list[Predictor]:
        return [_Posterior(self)]

    def particles(self, n: int, generator: th.Generator) -> Predictor:
        return _Posterior(self, th.randn(n, self.n_outputs, generator=generator).to(self.likelihood.noise.device))

    def minibatch_loss(self, data: Dataset, batch_size: int, run: Callable[..., Any], bfloat16: bool) -> Tensor:
        """Minus the evidence lower bound, over the targets that are known."""
        batch = data.take(th.randint(len(data.inputs), (batch_size,), device=data.inputs.device))
        posterior = self.gp(batch.inputs)
        mean = posterior.mean.T.detach()
        errors = batch.errors(mean).T
        fit = self.likelihood.expected_log_prob(mean.T + errors.nan_to_num(0.0), posterior) * errors.isfinite()
        return (self.gp.variational_strategy.kl_divergence() / len(data.inputs) - fit.mean(1)).mean()
