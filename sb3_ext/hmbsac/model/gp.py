"""A sparse Gaussian process as the dynamics model. It needs the ``gp`` extra."""

from collections.abc import Callable
from typing import Any

import torch as th
from torch import Tensor

from sb3_ext.common.arguments import require_integers
from sb3_ext.hmbsac.model.dynamics import Dataset, Dynamics
from sb3_ext.hmbsac.model.losses import Moments
from sb3_ext.offpolicy.compiler import eagerly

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


class SparseGP(Dynamics):
    """One variational GP per output (Hensman et al. 2013), with an RBF kernel on a linear mean.

    :param n_inducing: Inducing points per output. They set the cost, which does not grow with the data.
    """

    default_learning_rate = 2e-2

    def __init__(self, n_inputs: int, n_outputs: int, n_inducing: int = 64) -> None:
        super().__init__()
        self.n_inducing = n_inducing
        self.n_outputs = n_outputs
        self.n_seen = 1
        require_integers(self, 1, "n_inducing")
        self.gp = _IndependentGPs(n_inputs, n_outputs, n_inducing)
        self.likelihood = gpytorch.likelihoods.GaussianLikelihood(batch_shape=th.Size([n_outputs]))
        self.likelihood.noise = 0.1
        self.eval()

    def before_fit(self, data: Dataset, n_seen: int) -> None:
        self.n_seen = n_seen
        strategy = self.gp.variational_strategy
        if not strategy.variational_params_initialized:
            points = data.inputs[th.randint(len(data.inputs), (self.n_inducing,))]
            # The jitter separates rows that were drawn twice.
            strategy.inducing_points.data.copy_(points + 0.1 * th.randn_like(points))

    def _pad(self, targets: Tensor) -> Tensor:
        return th.nn.functional.pad(targets, (0, self.n_outputs - targets.shape[1])).T

    def minibatch_loss(self, data: Dataset, batch_size: int, run: Callable[..., Any] = eagerly) -> Tensor:
        rows = th.randint(len(data.inputs), (batch_size,), device=data.inputs.device)
        elbo = gpytorch.mlls.VariationalELBO(self.likelihood, self.gp, num_data=self.n_seen)
        return -elbo(self.gp(data.inputs[rows]), self._pad(data.targets[rows]))[: data.targets.shape[1]].mean()

    def unit_errors(self, data: Dataset) -> Tensor:
        return (self.gp(data.inputs).mean - self._pad(data.targets)).square().mean(1)

    def predict(self, inputs: Tensor, random_member: bool = False) -> Moments:
        posterior = self.gp(inputs)
        return Moments(posterior.mean.T, posterior.stddev.T, self.likelihood.noise.sqrt().T.expand(len(inputs), -1))
