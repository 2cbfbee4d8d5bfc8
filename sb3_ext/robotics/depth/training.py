"""Trains the depth network on the simulator's own true depth."""

from collections.abc import Iterable

import numpy as np
import torch as th
from rich.progress import track
from torch import Tensor

from sb3_ext.common.arguments import require_count
from sb3_ext.common.threads import training_threads
from sb3_ext.envs.underwater_camera import UnderwaterCameraEnv
from sb3_ext.robotics.depth import losses
from sb3_ext.robotics.depth.network import DepthNetwork

BATCH_SIZE, LEARNING_RATE = 32, 5e-3
FRAMES_PER_FIELD = 4
# A frame is drawn about this often, and at most this many are kept, which take 180 MB.
REUSE, MAX_FRAMES = 8, 50_000


def render_frames(n_frames: int, seed: int, visibility: float | str = "random") -> tuple[Tensor, Tensor]:
    """Images from random places in random fields, and their relative inverse depths."""
    env, frames = UnderwaterCameraEnv(visibility=visibility), []
    for index in range(n_frames):
        if index % FRAMES_PER_FIELD == 0:
            env.reset(seed=None if index else seed)
        image, depth = env.glimpse()
        frames.append((image, depth.astype(np.float32)))
    images, depths = (th.from_numpy(np.stack(column)) for column in zip(*frames, strict=True))
    return images, losses.relative(losses.inverse_depth(depths))


def train_depth_network(gradient_steps: int = 4000, seed: int = 0, progress_bar: bool = False) -> DepthNetwork:
    """A new network, trained at every visibility."""
    require_count("gradient_steps", gradient_steps)
    require_count("seed", seed, 0)
    images, targets = render_frames(min(gradient_steps * BATCH_SIZE // REUSE, MAX_FRAMES), seed)
    with th.random.fork_rng([]):
        th.manual_seed(seed)
        network = DepthNetwork()
        optimizer = th.optim.Adam(network.parameters(), fused=True)
        schedule = th.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, gradient_steps + 1)
        with training_threads(network):
            for _ in track(range(gradient_steps), "Training", disable=not progress_bar):
                rows = th.randint(len(images), (BATCH_SIZE,))
                optimizer.zero_grad()
                (network(images[rows].float()) - targets[rows]).abs().mean().backward()
                optimizer.step()
                schedule.step()
    return network.eval()


@th.no_grad()
def held_out_errors(network: DepthNetwork, visibilities: Iterable[float], seed: int) -> dict[float, tuple[float, float]]:
    """At each visibility: the network's error on new fields, and that of always answering with the median frame."""
    errors = {}
    for visibility in visibilities:
        images, targets = render_frames(400, seed, visibility)
        blind = targets.median(0).values.expand_as(targets)
        errors[visibility] = (
            losses.depth_error(network(images.float()), targets).item(),
            losses.depth_error(blind, targets).item(),
        )
    return errors
