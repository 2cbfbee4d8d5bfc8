"""Learns where episodes terminate."""

from typing import NamedTuple

import torch as th
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_ext.offpolicy.networks import MLPFunction, StackedMLP

FUNCTION = MLPFunction(F.silu)


class Classifier(NamedTuple):
    """The log-odds of terminating, (batch,), as a pure function."""

    weights: list[Tensor]
    log_odds: Tensor

    def __call__(self, inputs: Tensor) -> Tensor:
        return FUNCTION(self.weights, inputs).flatten() + self.log_odds


class TerminationModel(nn.Module):
    """A classifier of transitions. It sees the next state, so it also judges states that η has moved.

    Terminations are rare, so it trains on balanced batches and adds their true odds back when it predicts.
    """

    log_odds: Tensor

    def __init__(self, n_inputs: int) -> None:
        super().__init__()
        self.network = StackedMLP(1, [n_inputs, 64, 64, 1], FUNCTION)
        self.register_buffer("log_odds", th.tensor(-th.inf))

    def frozen(self) -> Classifier:
        return Classifier([weight.detach() for weight in self.network.parameters()], self.log_odds)

    def has_seen_any(self) -> bool:
        return bool(self.log_odds > -th.inf)

    def forward(self, inputs: Tensor) -> Tensor:
        """(batch,) booleans. All are false until a termination has been seen."""
        return self.frozen()(inputs) > 0

    def fit(self, optimizer: th.optim.Optimizer, inputs: Tensor, terminated: Tensor, n_steps: int, batch_size: int) -> None:
        endings, others = inputs[terminated > 0], inputs[terminated == 0]
        if len(endings) == 0:
            return
        self.log_odds.copy_(terminated.mean().logit())
        if len(others) == 0:
            return
        half = max(batch_size // 2, 1)
        labels = (th.arange(2 * half, device=inputs.device) < half).float()
        for _ in range(n_steps):
            batch = th.cat([rows[th.randint(len(rows), (half,))] for rows in (endings, others)])
            loss = F.binary_cross_entropy_with_logits(self.network(batch).flatten(), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
