"""Replaces a camera's image by a history of depth images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from torch.nn import functional as F

from sb3_ext.common.arguments import FunctionLike, refuse_unknown, require_booleans, require_integers, resolve_function
from sb3_ext.common.spaces import parts
from sb3_ext.robotics.depth import losses
from sb3_ext.robotics.depth.network import DepthNetwork


class PredictedDepth(gym.ObservationWrapper):
    """Turns one entry of a Dict, an image, into ``depth``: the last frames of inverse depth, each scaled to [0, 1].

    :param depth_fn: From one image to a (rows, columns) array or tensor of any size and scale; or its dotted path; or an
        ``.npz`` from ``sb3-ext train-depth``. By default, the network that comes with the package.
    :param inverse: Whether larger values are nearer, as with MiDaS, DPT and Depth Anything. False is for distances.
    :param size: (rows, columns) that each frame is resized to.
    :param history: The frames in an observation, oldest first.
    :param key: The entry that holds the image.
    """

    def __init__(
        self,
        env: gym.Env,
        depth_fn: FunctionLike | Path | None = None,
        inverse: bool = True,
        size: Sequence[int] = (8, 16),
        history: int = 4,
        key: str = "camera",
    ) -> None:
        super().__init__(env)
        if np.shape(size) != (2,):
            raise ValueError(f"size must be (rows, columns), got {size!r}")
        (self.rows, self.columns), self.inverse, self.history, self.key = size, inverse, history, key
        require_integers(self, 1, "rows", "columns", "history")
        require_booleans(self, "inverse")
        refuse_unknown([key], parts(env.observation_space), "The observation")
        if depth_fn is None:
            self.depth_fn = DepthNetwork.load().predict
        elif isinstance(depth_fn, Path) or str(depth_fn).lower().endswith(".npz"):
            self.depth_fn = DepthNetwork.load(str(depth_fn)).predict
        else:
            self.depth_fn = resolve_function(depth_fn, "depth_fn")
        others = {name: space for name, space in parts(env.observation_space).items() if name != key}
        self.observation_space = spaces.Dict(others | {"depth": spaces.Box(0, 1, (history, *size))})
        self.frames: np.ndarray | None = None

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.frames = None
        return super().reset(**kwargs)

    @th.no_grad()
    def observation(self, observation: dict[str, Any]) -> dict[str, Any]:
        answer = self.depth_fn(observation[self.key])
        depth = (answer.cpu() if isinstance(answer, th.Tensor) else th.from_numpy(np.array(answer, np.float32))).float()
        # Networks often keep an axis for the batch or the channel.
        if (depth := depth.squeeze()).ndim != 2:
            raise ValueError(f"depth_fn must return one (rows, columns) array, got the shape {tuple(depth.shape)}.")
        if not (depth := depth if self.inverse else losses.inverse_depth(depth)).isfinite().all():
            raise ValueError("depth_fn returned NaN or an infinite inverse depth.")
        frame = losses.relative(F.adaptive_avg_pool2d(depth[None], (self.rows, self.columns))).numpy()
        self.frames = frame.repeat(self.history, 0) if self.frames is None else np.concatenate([self.frames[1:], frame])
        return {name: part for name, part in observation.items() if name != self.key} | {"depth": self.frames}


class TrueDepth(PredictedDepth):
    """The same from the simulator's ``true_depth()``, which is the best that any network could give."""

    def __init__(self, env: gym.Env, size: Sequence[int] = (8, 16), history: int = 4, key: str = "camera") -> None:
        true_depth = env.get_wrapper_attr("true_depth")
        super().__init__(env, lambda _: true_depth(), False, size, history, key)
