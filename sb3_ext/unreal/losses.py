"""The targets of UNREAL's auxiliary tasks."""

import torch as th
from torch import Tensor
from torch.nn import functional as F

# The observations from which a reward is predicted.
N_FRAMES = 3


def pixel_changes(frames: Tensor, cell_size: int) -> Tensor:
    """(steps, envs, rows, columns): each cell's mean absolute change, as a share of the full range of a pixel.

    :param frames: (steps + 1, envs, channels, height, width), from 0 to 255. Pixels beyond the last whole cell are left out.
    """
    return F.avg_pool2d(frames.float().diff(dim=0).abs().mean(2), cell_size) / 255


def sequence_returns(rewards: Tensor, values: Tensor, dones: Tensor, terminations: Tensor, gamma: float) -> Tensor:
    """Each step's return to the end of its sequence or episode. Tensors are (steps, envs, ...), or broadcast to it.

    Replay keeps no final observations. So where an episode is cut short, the return is that step's own value.

    :param values: Has one more step, from which the last return is completed.
    """
    returns = values.clone()
    for step in reversed(range(len(rewards))):
        at_end = th.where(terminations[step], rewards[step], values[step])
        returns[step] = th.where(dones[step], at_end, rewards[step] + gamma * returns[step + 1])
    return returns[:-1]


def reward_classes(rewards: Tensor) -> Tensor:
    """0 for a negative reward, 1 for none and 2 for a positive one."""
    return rewards.sign().long() + 1


def skewed_weights(rewards: Tensor) -> Tensor:
    """Sampling weights under which steps with a reward and steps without are equally likely, if there are both."""
    is_rewarding = rewards != 0
    return 1 / th.where(is_rewarding, is_rewarding.sum(), (~is_rewarding).sum())


def frame_steps(steps: Tensor, ages: Tensor) -> Tensor:
    """(batch, N_FRAMES): the steps up to each of ``steps``. The first that its episode has stands in for earlier ones."""
    lags = th.arange(N_FRAMES, device=steps.device).flip(0)
    return steps[:, None] - th.minimum(lags, th.minimum(ages, steps)[:, None])
