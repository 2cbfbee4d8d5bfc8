"""Lets a policy be deep-copied after an update."""

import torch as th
from torch import nn


def forget_distributions(policy: nn.Module) -> None:
    """SB3's action distributions keep tensors from their last use, and one that has a history cannot be copied."""
    for module in policy.modules():
        kept = getattr(getattr(module, "action_dist", None), "__dict__", {})
        for name, value in kept.items():
            if name in ("distribution", "weights_dist"):
                kept[name] = None
            elif isinstance(value, th.Tensor) and not value.is_leaf:
                kept[name] = value.detach()
