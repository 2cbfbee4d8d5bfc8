"""When Gymnasium's MuJoCo tasks (v5, default arguments) terminate, for use as ``termination_fn``."""

import torch as th
from torch import Tensor

__all__ = ["ant", "hopper", "humanoid", "inverted_double_pendulum", "inverted_pendulum", "never", "walker2d"]


def never(obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
    """HalfCheetah, HumanoidStandup, Pusher, Reacher and Swimmer."""
    return th.zeros(len(action), dtype=th.bool, device=action.device)


def inverted_pendulum(obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
    """The rule of InvertedPendulum-v5."""
    return next_obs[:, 1].abs() > 0.2


def inverted_double_pendulum(obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
    """The tip's height follows from the two angles; each pole is 0.6 m long."""
    sin_1, sin_2, cos_1, cos_2 = next_obs[:, 1:5].T
    return 0.6 * (cos_1 + cos_1 * cos_2 - sin_1 * sin_2) <= 1


def hopper(obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
    """The rule of Hopper-v5."""
    return (next_obs[:, 0] <= 0.7) | (next_obs[:, 1].abs() >= 0.2) | (next_obs[:, 1:].abs() >= 100).any(1)


def walker2d(obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
    """The rule of Walker2d-v5."""
    return (next_obs[:, 0] <= 0.8) | (next_obs[:, 0] >= 2) | (next_obs[:, 1].abs() >= 1)


def ant(obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
    """The rule of Ant-v5."""
    return (next_obs[:, 0] < 0.2) | (next_obs[:, 0] > 1)


def humanoid(obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
    """The rule of Humanoid-v5."""
    return (next_obs[:, 0] <= 1) | (next_obs[:, 0] >= 2)
