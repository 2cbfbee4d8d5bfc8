"""The paper's search for centres, within a share of the KL bound. States here are scaled for the distance."""

import math
from dataclasses import dataclass

import torch as th
from torch import Tensor

from sb3_ext.metricrl import losses
from sb3_ext.metricrl.losses import Anchor, Mixture

# Every proposal is judged on a sample of the states, and the best few then on all of them.
N_SCREENING_STATES = 256
N_FINALISTS = 8
PROPOSALS_AT_ONCE = 250
# A centre moves to one of this many states, those farthest from the centres.
MAX_CANDIDATES = 4096
GROWTH = 1.8
# Shares of the KL bound: what deleting may use, and what the experts that fill the gaps may bring that to.
DELETION_SHARE, REFILL_SHARE = 0.5, 0.66
MAX_REFILL_WEIGHT = 10.0


def draw_by_rank(order: Tensor, n_proposals: int, size: int) -> Tensor:
    """(n_proposals, size) entries of ``order``, each row without replacement, with probability ∝ 1 / rank."""
    chances = 1 / th.arange(1, len(order) + 1, device=order.device)
    return order[chances.expand(n_proposals, -1).multinomial(size)]


@dataclass(frozen=True)
class CentreSearch:
    """One rollout's (batch, n) states, and the limits within which the centres may move to them."""

    states: Tensor
    anchor: Anchor
    temperature: float
    max_kl: float

    def _phi(self, centres: Tensor) -> Tensor:
        # ``losses.closeness`` would hold every difference at once, and there are thousands of proposals.
        return (-self.temperature * th.cdist(self.states, centres, compute_mode="donot_use_mm_for_euclid_dist").square()).exp()

    def _kl(self, phi: Tensor, weights: Tensor, actions: Tensor) -> Tensor:
        return losses.mean_kl(losses.mixture_mean(phi, weights, actions), self.anchor)

    def swap(self, centres: Tensor, mixture: Mixture, size: float, n_proposals: int) -> tuple[Tensor, Tensor, float]:
        """Which experts move, the rows of ``states`` that they move to, and the ``size`` to try first next time."""
        phi = self._phi(centres)
        least_used = losses.shares(phi, mixture.weights).sum(0).argsort(stable=True)
        farthest = th.cdist(self.states, centres).mean(1).argsort(descending=True, stable=True)[:MAX_CANDIDATES]
        rows = th.randperm(len(self.states), device=phi.device)[:N_SCREENING_STATES]
        sample = CentreSearch(
            self.states[rows], self.anchor._replace(mean=self.anchor.mean[rows]), self.temperature, self.max_kl
        )
        while size >= 1:
            n_moved = min(math.ceil(size), len(farthest))
            experts, targets = (draw_by_rank(order, n_proposals, n_moved) for order in (least_used, farthest))
            scores = sample._scores(centres, mixture, experts, self.states[targets])
            finalists = scores.topk(min(N_FINALISTS, n_proposals)).indices
            scores = self._scores(centres, mixture, experts[finalists], self.states[targets[finalists]])
            if scores.max() > losses.distinctness(phi) + losses.SLACK:
                best = finalists[scores.argmax()]
                return experts[best], targets[best], min(GROWTH * size, len(centres))
            size /= 2
        return least_used[:0], farthest[:0], 1.0

    def _scores(self, centres: Tensor, mixture: Mixture, experts: Tensor, destinations: Tensor) -> Tensor:
        """Each proposal's distinctness, or -inf if it breaks the bound. ``experts`` is (proposals, moved)."""
        before, scores = self._phi(centres).T, []
        for some, places in zip(experts.split(PROPOSALS_AT_ONCE), destinations.split(PROPOSALS_AT_ONCE), strict=True):
            moved = self._phi(places.flatten(0, 1)).T.unflatten(0, some.shape)
            phi = before.repeat(len(some), 1, 1).scatter_(1, some[..., None].expand_as(moved), moved).transpose(1, 2)
            is_safe = self._kl(phi, mixture.weights, mixture.actions) < self.max_kl
            scores.append(th.where(is_safe, losses.distinctness(phi), -math.inf))
        return th.cat(scores)

    def deletable(self, centres: Tensor, mixture: Mixture) -> Tensor:
        """The experts that can all go, tried from the lightest up."""
        phi, weights, limit, deleted = self._phi(centres), mixture.weights, DELETION_SHARE * self.max_kl, []
        if self._kl(phi, weights, mixture.actions) < limit:
            for expert in weights.argsort(stable=True)[: len(self.states)]:
                without = weights.index_fill(0, expert, 0)
                if self._kl(phi, without, mixture.actions) < limit:
                    weights = without
                    deleted.append(int(expert))
        return th.tensor(deleted, dtype=th.long, device=phi.device)

    def refill_weight(self, centres: Tensor, mixture: Mixture, experts: Tensor) -> float:
        """About the largest weight that the new ``experts`` can share."""
        phi, low, high = self._phi(centres), 0.0, MAX_REFILL_WEIGHT
        for _ in range(30):
            middle = (low + high) / 2
            fits = self._kl(phi, mixture.weights.index_fill(0, experts, middle), mixture.actions) < REFILL_SHARE * self.max_kl
            low, high = (middle, high) if fits else (low, middle)
        return low
