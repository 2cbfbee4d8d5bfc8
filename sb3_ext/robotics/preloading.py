"""Puts demonstrations into an off-policy algorithm's replay buffer."""

from collections.abc import Callable

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from sb3_ext.common.pipeline import ObservationPipeline
from sb3_ext.common.replay import close_episodes
from sb3_ext.common.spaces import Batch, SpacesOnly, map_parts, parts, take
from sb3_ext.demonstrations import Demonstrations, load_demonstrations
from sb3_ext.demonstrations.loading import DemonstrationsLike, describe

MAX_ROWS_FOR_STATISTICS = 10_000
# Observations, actions and next observations, as arrays in the environment's units, to a reward for each.
RewardFunction = Callable[[Batch, np.ndarray, Batch], np.ndarray]


def _sequence(data: Demonstrations) -> tuple[Batch, np.ndarray, np.ndarray]:
    """The observations with each episode's final one in place, their ages, and each step's row among them."""
    ends, ages = data.ends, data.ages
    observations = map_parts(lambda steps, last: np.insert(steps, ends, last, 0), data.observations, data.finals())
    return observations, np.insert(ages, ends, ages[ends - 1] + 1), np.arange(len(data)) + np.cumsum(ages == 0) - 1


def _computed_rewards(reward_fn: RewardFunction, data: Demonstrations, following: Batch) -> np.ndarray:
    """(steps,). The function sees only the steps whose outcome is known."""
    assert data.actions is not None
    kept, rewards = np.flatnonzero(data.has_outcome), np.zeros(len(data), np.float32)
    given = np.asarray(reward_fn(take(data.observations, kept), data.actions[kept], take(following, kept)))
    if given.shape not in ((len(kept),), (len(kept), 1)):
        raise ValueError(f"reward_fn must give one reward for each of the {len(kept)} steps, but gave shape {given.shape}.")
    rewards[kept] = given.ravel()
    if not (is_finite := np.isfinite(rewards)).all():
        raise ValueError(f"reward_fn gave {rewards[is_finite.argmin()]} at step {is_finite.argmin()}.")
    return rewards


def _rewards(data: Demonstrations, following: Batch, env: VecEnv, name: str) -> np.ndarray:
    if data.rewards is not None:
        return data.rewards
    if "achieved_goal" not in parts(following) or not env.has_attr("compute_reward"):
        raise ValueError(f"{name}: it has no rewards. Add them, or give a reward_fn.")
    goals = following["achieved_goal"], data.observations["desired_goal"]
    return env.env_method("compute_reward", *goals, [{}] * len(data), indices=0)[0]


def preload_demonstrations(
    model: BaseAlgorithm,
    demonstrations: DemonstrationsLike,
    *,
    reward_fn: RewardFunction | None = None,
    exact_actions: bool = False,
    min_steps: int = 1,
) -> int:
    """Add demonstrations, in any format that GAIL reads, to the model's replay buffer, and return how many steps that was.

    With several environments, the steps are shared out among them, and the first few are repeated to fill the last row.
    The steps count towards the statistics of a ``VecNormalize``, through which the buffer is read.

    :param reward_fn: Gives the rewards, in place of any that the data has. It takes a batch of observations, of actions and
        of next observations, as NumPy arrays in the environment's own units.
    :param exact_actions: Refuse any action outside the action space, instead of clipping it.
    :param model: An off-policy model.
    :param demonstrations: Anything that ``load_demonstrations`` takes.
    :param min_steps: Refuse data with fewer usable steps.
    """
    if not isinstance(model, OffPolicyAlgorithm) or model.replay_buffer is None:
        raise ValueError(f"Preloading needs an off-policy model, got {type(model).__name__}.")
    buffer, name = model.replay_buffer, describe(demonstrations)
    env = model.env or DummyVecEnv([lambda: SpacesOnly(model.observation_space, model.action_space)])
    data = load_demonstrations(demonstrations, env, exact_actions)
    if data.actions is None or buffer.action_space != model.action_space:
        raise ValueError(f"{name}: it lacks the actions that {type(model).__name__} stores, from {buffer.action_space}.")
    is_kept = data.has_outcome
    kept = np.flatnonzero(is_kept)
    n_rows = -(-len(kept) // buffer.n_envs)
    if len(kept) < min_steps or n_rows >= buffer.buffer_size:
        raise ValueError(
            f"{name}: it has {len(kept)} usable steps, but needs from {min_steps} to below buffer_size={model.buffer_size}."
        )

    observations, ages, rows = _sequence(data)
    following = take(observations, rows + 1)
    rewards = _rewards(data, following, env, name) if reward_fn is None else _computed_rewards(reward_fn, data, following)
    actions = model.policy.scale_action(data.actions) if isinstance(model.action_space, spaces.Box) else data.actions
    dones = data.terminations | data.truncations | ~np.append(is_kept[1:] | (data.ages[1:] == 0), True)
    pipeline = ObservationPipeline(env)
    pipeline.fit_normalizers(observations, ages, rows[:: -(-len(rows) // MAX_ROWS_FOR_STATISTICS)], len(rows))
    pipeline.layers = [layer for layer in pipeline.layers if not isinstance(layer, VecNormalize)]
    close_episodes(buffer)
    for index, steps in enumerate(np.resize(kept, (buffer.n_envs, n_rows)).T):
        ended = dones[steps] | (index == n_rows - 1)
        infos = [{"TimeLimit.truncated": cut} for cut in ended & ~data.terminations[steps]]
        obs, next_obs = (pipeline.to_policy(observations, ages, rows[steps] + later) for later in (0, 1))
        buffer.add(obs, next_obs, actions[steps], rewards[steps], ended, infos)
    return len(kept)


class PreloadCallback(BaseCallback):
    """Calls ``preload_demonstrations`` when training starts on an empty buffer, and so not when a run is resumed.

    :param demonstrations: Anything that ``load_demonstrations`` takes.
    :param reward_fn: As in ``preload_demonstrations``.
    """

    def __init__(self, demonstrations: DemonstrationsLike, reward_fn: RewardFunction | None = None) -> None:
        super().__init__()
        self.demonstrations, self.reward_fn = demonstrations, reward_fn

    def _init_callback(self) -> None:
        buffer = getattr(self.model, "replay_buffer", None)
        if buffer is None or buffer.size() == 0:
            n_steps = preload_demonstrations(self.model, self.demonstrations, reward_fn=self.reward_fn)
            self.logger.info(f"Preloaded {n_steps} steps of demonstrations")

    def _on_step(self) -> bool:
        return True
