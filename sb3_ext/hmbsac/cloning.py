"""Starts the actor at the behaviour in the buffer, so that it first meets the model where that has data."""

import torch as th
from torch.nn import functional as F

from sb3_ext.hmbsac.policies import MBSACPolicy
from sb3_ext.offpolicy.observations import AgentView
from sb3_ext.offpolicy.transitions import RealData

LEARNING_RATE, BATCH_SIZE = 3e-3, 256
# The noise that the actor starts with, as a logarithm: about 4% of the range of an action.
LOG_STD = -2.5


def clone_actor(policy: MBSACPolicy, real: RealData, view: AgentView, n_steps: int) -> None:
    optimizer = th.optim.Adam(policy.actor.parameters(), LEARNING_RATE, fused=True)
    schedule = th.optim.lr_scheduler.CosineAnnealingLR(optimizer, n_steps)
    for _ in range(n_steps):
        batch = real.sample(BATCH_SIZE)
        mean, log_std = policy.actor(view.obs(batch.obs))[0].chunk(2, dim=-1)
        loss = F.mse_loss(mean[:, : policy.action_dim].tanh(), batch.action) + 0.01 * (log_std - LOG_STD).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    optimizer.zero_grad()
    policy.average_actor.load_state_dict(policy.actor.state_dict())
