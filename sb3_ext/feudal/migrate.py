"""Before format 3, critics could also see the LSTMs' outputs. Those start afresh, and the actors stay as they are."""

from typing import Any

from torch import Tensor, nn

_CRITICS = ("manager_critic.", "worker_critic.")


def present_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Of a saved policy's constructor."""
    return {name: value for name, value in arguments.items() if name != "recurrent_critics"}


def has_old_critics(weights: dict[str, Tensor], policy: nn.Module) -> bool:
    """Their first layers were wider."""
    name = "manager_critic.0.weight"
    return name in weights and weights[name].shape[1] > policy.get_parameter(name).shape[1]


def present_weights(weights: dict[str, Tensor], policy: nn.Module) -> dict[str, Tensor]:
    """The saved weights, with ``policy``'s own critics in place of old ones."""
    if not has_old_critics(weights, policy):
        return weights
    return weights | {name: weight for name, weight in policy.state_dict().items() if name.startswith(_CRITICS)}


def present_optimizer(optimizer: dict[str, Any], weights: dict[str, Tensor], policy: nn.Module) -> dict[str, Any]:
    """The saved optimiser without its state for old critics. It knows weights by their places, and the critics have grown."""
    places = {name: place for place, (name, _) in enumerate(policy.named_parameters())}
    names, [group] = [name for name in places if name in weights], optimizer["param_groups"]
    state = {places[names[old]]: kept for old, kept in optimizer["state"].items() if not names[old].startswith(_CRITICS)}
    return {"state": state, "param_groups": [group | {"params": list(places.values())}]}
