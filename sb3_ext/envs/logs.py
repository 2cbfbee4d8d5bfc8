"""Makes the table that a plant's historian would give."""

from typing import Any

import gymnasium as gym
import numpy as np


def controller_logs(
    env_id: str, controller: Any, n_steps: int, seed: int, noise: float, names: list[str], **env_kwargs: Any
) -> Any:
    """A DataFrame of a controller's steps, with noise of this deviation on its actions.

    :param names: Of the observations and then the actions.
    """
    import pandas as pd

    env, rng = gym.make(env_id, **env_kwargs), np.random.default_rng(seed)
    space: Any = env.action_space
    rows: list[tuple[Any, ...]] = []
    batch, over = 0, True
    while len(rows) < n_steps:
        if over:
            batch, obs = batch + 1, env.reset(seed=int(rng.integers(2**31)))[0]
            controller.reset()
        action = (controller(obs) + rng.normal(0, noise, space.shape)).clip(space.low, space.high).astype(np.float32)
        next_obs, reward, terminated, timed_out, _ = env.step(action)
        rows.append((batch, *obs, *action, reward, terminated))
        obs, over = next_obs, terminated or timed_out
    return pd.DataFrame(rows, columns=["batch", *names, "reward", "terminated"])
