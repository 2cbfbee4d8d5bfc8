"""Gives a policy more inputs or outputs without changing what it does."""

from typing import Any

import torch as th
from torch import Tensor

NETWORKS = ("actor", "average_actor", "tried.network", "chosen.network", "critic", "critic_target")


def with_inputs(weights: dict[str, Tensor], network: str, columns: Tensor, n_inputs: int) -> dict[str, Tensor]:
    """A stacked network's first matrix for ``n_inputs``, of which these ``columns`` are the old ones. The others weigh 0."""
    name = f"{network}.weights.0"
    # The last matrix of a network is stored transposed.
    axis, old = 1 if f"{network}.weights.2" in weights else 2, weights[name]
    shape = [n_inputs if index == axis else size for index, size in enumerate(old.shape)]
    return {name: old.new_zeros(shape).index_copy(axis, columns.to(old.device), old)}


def widened(old: Any, new: Any) -> dict[str, Tensor]:
    """The weights of one policy, for another with a longer window."""
    weights, blank, columns = dict(old.state_dict()), new.state_dict(), old.window.columns_in(new.window)
    for network in NETWORKS:
        n_others = old.n_modes - 1 + (old.output_dim if network.startswith("critic") else 0)
        places = th.cat([columns, new.window.size + th.arange(n_others)])
        weights |= with_inputs(weights, network, places, new.window.size + n_others)
    for name in (
        "obs_scaler.mean",
        "obs_scaler.variance",
        *(f"{a}.{b}" for a in ("tried", "chosen") for b in ("mean", "std", "limit")),
    ):
        weights[name] = blank[name].index_copy(0, columns.to(blank[name].device), weights[name])
    return weights
