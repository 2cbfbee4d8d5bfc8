"""Learns where episodes terminate, and what that pays."""

import torch as th
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_ext.offpolicy.networks import MLPFunction, StackedMLP

N_REMEMBERED = 32


class Endings(nn.Module):
    """Two small networks of the next state and the action: a classifier, and the pay beyond the range of ordinary rewards.

    A network of all rewards would smear such a jump over the states before the end, and the agent would linger there.
    Terminations are rare, so the classifier trains on balanced batches, and adds their true odds back when it predicts.
    """

    log_odds: Tensor
    pay_mean: Tensor
    pay_std: Tensor
    # Some states in which episodes ended, from the lowest pay to the highest, for a model that has lost its data.
    states: Tensor
    pays: Tensor

    def __init__(self, n_inputs: int, state_size: int) -> None:
        super().__init__()
        self.network = StackedMLP(2, [n_inputs, 64, 64, 1], MLPFunction(F.silu))
        self.register_buffer("log_odds", th.tensor(-th.inf))
        self.register_buffer("pay_mean", th.zeros(()))
        self.register_buffer("pay_std", th.zeros(()))
        self.register_buffer("states", th.zeros(0, state_size))
        self.register_buffer("pays", th.zeros(0))

    def has_seen_any(self) -> bool:
        return bool(self.log_odds > -th.inf)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The (batch,) chances of terminating, and what it would pay. Only the chances have a gradient."""
        weights = [weight.detach() for weight in self.network.parameters()]
        logit = self.network.function([weight[:1] for weight in weights], inputs).flatten()
        pay = self.pay_mean.expand_as(logit)
        if self.pay_std > 0:
            scaled = self.network.function([weight[1:] for weight in weights], inputs.detach()).flatten()
            pay = (pay + self.pay_std * scaled).clamp(self.pays[0], self.pays[-1])
        # Smaller chances would have gradients in denormal numbers, which CPUs handle very slowly.
        return (logit + self.log_odds).clamp(-30, 30).sigmoid(), pay

    def remember(self, states: Tensor, pays: Tensor) -> None:
        """Take the scale of the pay from these endings."""
        rows = pays.argsort()[th.linspace(0, len(pays) - 1, min(N_REMEMBERED, len(pays))).round().long()]
        self.states, self.pays = states[rows], pays[rows]
        self.pay_std, self.pay_mean = th.std_mean(pays, correction=0)

    def fit(
        self, optimizer: th.optim.Optimizer, endings: Tensor, pays: Tensor, others: Tensor, n_steps: int, batch_size: int
    ) -> None:
        """From the inputs of steps that terminated, their pay, and the inputs of those that did not."""
        self.log_odds.copy_((th.tensor(len(endings)) / len(others)).log())
        half, targets = max(batch_size // 2, 1), ((pays - self.pay_mean) / self.pay_std).nan_to_num(0.0, 0.0, 0.0)
        others = others if len(others) > 0 else endings
        labels = (th.arange(2 * half, device=pays.device) < half).float()
        for _ in range(n_steps):
            rows = th.randint(len(endings), (half,))
            logit, pay = self.network(th.cat([endings[rows], others[th.randint(len(others), (half,))]]))[..., 0]
            loss = F.binary_cross_entropy_with_logits(logit, labels) + F.mse_loss(pay[:half], targets[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
