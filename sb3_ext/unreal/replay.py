"""The latest steps, in order, for the auxiliary tasks."""

from typing import NamedTuple

import torch as th
from torch import Tensor
from torch.utils._pytree import tree_map

from sb3_ext.common.spaces import Batch, take
from sb3_ext.onpolicy.stateful_ppo import Rollout
from sb3_ext.unreal import losses


class Steps(NamedTuple):
    """Tensors are (steps, envs, ...). The last four are the policy's state before each step."""

    observations: Batch
    actions: Tensor
    rewards: Tensor
    dones: Tensor
    terminations: Tensor
    hidden: Tensor
    cell: Tensor
    last_action: Tensor
    age: Tensor

    @classmethod
    def of(cls, rollout: Rollout) -> "Steps":
        return cls(*(rollout.record[name] if name in rollout.record else getattr(rollout, name) for name in cls._fields))

    def at(self, *index: Tensor | slice) -> "Steps":
        return Steps(*(take(field, index) for field in self))

    def after(self, earlier: "Steps | None", n_kept: int) -> "Steps":
        """A copy of the latest ``n_kept`` steps of both."""
        return tree_map(lambda *pieces: th.cat(pieces)[-n_kept:], *([self] if earlier is None else [earlier, self]))

    def sample_sequences(self, n_sequences: int, length: int) -> "Steps":
        """Each may run over the ends of episodes."""
        (n_steps, n_envs), device = self.rewards.shape, self.rewards.device
        length = min(length, n_steps)
        starts = th.randint(n_steps - length + 1, (n_sequences,), device=device)
        return self.at(starts + th.arange(length, device=device)[:, None], th.randint_like(starts, n_envs))

    def sample_rewards(self, n_samples: int) -> tuple[Batch, Tensor]:
        """(samples, frames, ...) observations, and the reward that followed each sample's last."""
        drawn = losses.skewed_weights(self.rewards).flatten().multinomial(n_samples, replacement=True)
        steps, envs = drawn // self.rewards.shape[1], drawn % self.rewards.shape[1]
        frames = losses.frame_steps(steps, self.age[steps, envs])
        return take(self.observations, (frames, envs[:, None])), self.rewards[steps, envs]
