"""A sparse Gaussian process as the model of the dynamics. It needs the ``gp`` extra."""

from typing import NamedTuple

import torch as th
from torch import Tensor

from sb3_ext.common.arguments import require_integers
from sb3_ext.world.dynamics import Dynamics
from sb3_ext.world.losses import Moments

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
    """As a ``Predictor``. A deal is (batch, outputs) epistemic deviations by which each row's mean is moved."""

    model: "SparseGP"

    def trusted(self) -> "_Posterior":
        return self

    def __call__(self, inputs: Tensor) -> Moments:
        posterior, noise = self.model.gp(inputs), self.model.likelihood.noise.detach().sqrt().T
        return Moments(posterior.mean.T, posterior.stddev.T, noise.expand(len(inputs), -1))

    def sample(self, inputs: Tensor, deal: Tensor | None) -> tuple[Tensor, Tensor]:
        mean, std, noise = self(inputs)
        return mean if deal is None else mean + deal.repeat(len(inputs) // len(deal), 1) * std, noise

    def loss(self, weights: list[Tensor], inputs: Tensor, targets: Tensor, counts: Tensor, n_steps: Tensor) -> Tensor:
        """Minus the evidence lower bound. The weights are the module's own."""
        fit = self.model.likelihood.expected_log_prob(targets[0].T, self.model.gp(inputs[0])) * counts[0].T
        return (self.model.gp.variational_strategy.kl_divergence() / n_steps - fit.mean(1)).mean()


class SparseGP(Dynamics):
    """One variational GP per output (Hensman et al. 2013), with an RBF kernel on a linear mean.

    :param n_inducing: Inducing points per output. They set the cost, which does not grow with the data.
    """

    default_learning_rate = 4e-2
    is_traceable = False

    def __init__(self, n_inputs: int, n_outputs: int, n_inducing: int = 64) -> None:
        super().__init__()
        self.n_inducing = n_inducing
        self.n_outputs = n_outputs
        require_integers(self, 1, "n_inducing")
        self.gp = _IndependentGPs(n_inputs, n_outputs, n_inducing)
        self.likelihood = gpytorch.likelihoods.GaussianLikelihood(batch_shape=th.Size([n_outputs]))
        self.likelihood.noise = 0.1

    def before_fit(self, inputs: Tensor, targets: Tensor) -> None:
        strategy = self.gp.variational_strategy
        if not strategy.variational_params_initialized:
            points = inputs[th.randint(len(inputs), (self.n_inducing,))]
            # The jitter separates rows that were drawn twice.
            strategy.inducing_points.data.copy_(points + 0.1 * th.randn_like(points))

    def predictor(self, bfloat16: bool = False) -> _Posterior:
        return _Posterior(self)

    def deal(self, n: int, turn: int, generator: th.Generator) -> Tensor:
        return th.randn(n, self.n_outputs, generator=generator).to(self.likelihood.noise.device)
