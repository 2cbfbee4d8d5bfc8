"""The policy as a person or another program reads it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th

from sb3_ext.metricrl import losses
from sb3_ext.metricrl.policies import MetricPolicy

RULES_FORMAT = 1


@dataclass(frozen=True)
class Explanation:
    """``mean`` = ``shares @ actions + default_share * default_action``, all in the environment's own units.

    ``shares``, ``default_share`` and ``mean`` have a leading axis if a batch was explained.

    :param shares: (K,). With the default expert's, they add up to 1.
    :param prototypes: (K, observation size): the state that each expert is centred on.
    :param actions: (K, action size)
    :param mean: The deterministic action, before it is clipped to the bounds.
    :param default_share: The share of the default expert, which acts far from every prototype.
    :param default_action: Its action.
    """

    shares: np.ndarray
    prototypes: np.ndarray
    actions: np.ndarray
    default_share: np.ndarray
    default_action: np.ndarray
    mean: np.ndarray


@th.no_grad()
def explain(policy: MetricPolicy, observation: np.ndarray) -> Explanation:
    obs, is_batch = policy.obs_to_tensor(observation)
    states = policy.raw(obs)  # type: ignore[arg-type]
    phi, rows = policy.closeness(states), slice(None) if is_batch else 0
    shares, default_share = losses.shares(phi, policy.weights)[rows], 1 / losses.normalizer(phi, policy.weights)[rows]
    fields = shares, policy.centres, policy.default_action + policy.actions, default_share, policy.default_action
    return Explanation(*(field.cpu().numpy().copy() for field in (*fields, policy.mean(states)[rows])))


@th.no_grad()
def as_rules(policy: MetricPolicy, feature_names: Sequence[str] | None, clip: float) -> dict[str, Any]:
    """The content of the exported file.

    :param clip: The deviations at which ``VecNormalize`` clips observations before the policy gets them.
    """
    n_features, bounds = policy.centres.shape[1], policy.action_space
    if feature_names is not None and (isinstance(feature_names, str) or len(feature_names) != n_features):
        raise ValueError(f"feature_names must be a list of {n_features} names, got {feature_names!r}")
    arrays = {
        "distance_scale": policy.distance_scale,
        "prototypes": policy.centres,
        "weights": policy.weights,
        "actions": policy.default_action + policy.actions,
        "default_action": policy.default_action,
        "action_low": bounds.low.ravel(),  # type: ignore[attr-defined]
        "action_high": bounds.high.ravel(),  # type: ignore[attr-defined]
        "action_std": policy.log_std.exp(),
    }
    if math.isfinite(clip):
        low, high = (policy.obs_mean + end * policy.obs_std for end in (-clip, clip))
        arrays |= {"observation_low": low, "observation_high": high}
    header = {
        "format": RULES_FORMAT,
        "feature_names": feature_names and list(feature_names),
        "temperature": policy.temperature,
    }
    return header | {name: array.tolist() for name, array in arrays.items()}
