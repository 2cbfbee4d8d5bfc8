"""Brings the weights of a model from before format 3 up to date. The actors act as they did.

Critics that could also see the LSTMs' outputs start afresh. The LSTMs gain an input for an episode's start, which they ignore.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

_CRITICS = ("manager_critic.", "worker_critic.")
_LSTM_INPUTS = ("manager_lstm.weight_ih_l0", "worker_lstm.weight_ih_l0")


def present_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Of a saved policy's constructor."""
    return {name: value for name, value in arguments.items() if name != "recurrent_critics"}


def _has_old_critics(weights: dict[str, Tensor], policy: nn.Module) -> bool:
    """Their first layers were wider."""
    name = "manager_critic.0.weight"
    return name in weights and weights[name].shape[1] > policy.get_parameter(name).shape[1]


def _widened(name: str, saved: Tensor, policy: nn.Module) -> Tensor:
    """A weight, or one of its moments."""
    lacks_input = name in _LSTM_INPUTS and saved.ndim == 2 and saved.shape[1] + 1 == policy.get_parameter(name).shape[1]
    return F.pad(saved, (0, 1)) if lacks_input else saved


def present_weights(weights: dict[str, Tensor], policy: nn.Module) -> dict[str, Tensor]:
    """The saved weights in the shapes of ``policy``'s, with its own critics in place of old ones."""
    present = {name: _widened(name, weight, policy) for name, weight in weights.items()}
    if _has_old_critics(weights, policy):
        present |= {name: weight for name, weight in policy.state_dict().items() if name.startswith(_CRITICS)}
    return present


def present_optimizer(optimizer: dict[str, Any], weights: dict[str, Tensor], policy: nn.Module) -> dict[str, Any]:
    """The saved optimiser without its state for old critics. It knows weights by their places, and the critics have grown."""
    places = {name: place for place, (name, _) in enumerate(policy.named_parameters())}
    names, dropped = [name for name in places if name in weights], _CRITICS if _has_old_critics(weights, policy) else ()
    state = {
        places[names[old]]: {key: _widened(names[old], moment, policy) for key, moment in kept.items()}
        for old, kept in optimizer["state"].items()
        if not names[old].startswith(dropped)
    }
    return {"state": state, "param_groups": [optimizer["param_groups"][0] | {"params": list(places.values())}]}


def is_old(weights: dict[str, Tensor], policy: nn.Module) -> bool:
    return any(_widened(name, weight, policy) is not weight for name, weight in weights.items())
