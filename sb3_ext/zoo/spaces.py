"""Fits a ``default`` entry to a task's spaces, and says which wrapper mends a space that is refused."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ext.common.arguments import constructor_parameters
from sb3_ext.common.spaces import default_policy, parts
from sb3_ext.pnn import ProgressiveDQN

# The smallest side that SB3's CNN takes.
MIN_PICTURE = 36
# The most steps that a replay buffer of pictures holds by default.
PICTURE_BUFFER_SIZE = 100_000
_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_FLATTEN = "gymnasium.wrappers.FlattenObservation"


def _has_picture(space: spaces.Space) -> bool:
    return any(is_image_space(part) for part in parts(space).values())


def _is_small_picture(space: spaces.Space) -> bool:
    # The least of the three sizes is the number of channels.
    return is_image_space(space) and sorted(space.shape or ())[1] < MIN_PICTURE


def fitting_settings(cls: Any, space: spaces.Space) -> dict[str, Any]:
    """The policy, and a replay buffer that can hold it. An algorithm that has no policy for the space refuses it itself."""
    name = "CnnPolicy" if is_image_space(space) and not _is_small_picture(space) else default_policy(space)
    settings: dict[str, Any] = {"policy": name if name in cls.policy_aliases else "MlpPolicy"}
    size = constructor_parameters(cls).get("buffer_size")
    if _has_picture(space) and size is not None and size.default > PICTURE_BUFFER_SIZE:
        settings["buffer_size"] = PICTURE_BUFFER_SIZE
    if cls is ProgressiveDQN and isinstance(space, spaces.Dict):
        # SB3's buffer for a Dict has no n-step returns.
        settings["n_steps"] = 1
    return settings


def fitting_normalization(space: spaces.Space) -> dict[str, Any]:
    """``VecNormalize``'s arguments, so that it takes the vectors and leaves pictures and categories alone."""
    keys = [key for key, part in parts(space).items() if isinstance(part, spaces.Box) and not is_image_space(part)]
    return {} if len(keys) == len(parts(space)) else {"norm_obs_keys": keys} if keys else {"norm_obs": False}


def _use(wrapper: object) -> str:
    return f"""pass --hyperparams "env_wrapper:{[wrapper]}", or add that to the entry."""


def _observation_advice(space: spaces.Space) -> str:
    if space.is_np_flattenable:
        return f"To make it a vector, {_use(_FLATTEN)}"
    return "Keep only its arrays, with gymnasium.wrappers.FilterObservation or TransformObservation as env_wrapper."


def _action_advice(space: spaces.Space, refusal: str = "") -> str:
    # These are SB3's words for an action of the wrong kind.
    if isinstance(space, spaces.Box) and space.is_bounded() and "as action spaces" in refusal:
        return "To make it discrete, " + _use({"gymnasium.wrappers.DiscretizeAction": {"bins": 5}})
    return "Choose another algorithm, or map a supported space onto it with gymnasium.wrappers.TransformAction as env_wrapper."


def require_arrays(env: gym.Env) -> gym.Env:
    """Refuse what no ``VecEnv`` can hold. It is a wrapper's function, so that it runs before one is built."""
    space = env.observation_space
    pieces = space.spaces if isinstance(space, spaces.Tuple) else parts(space).values()
    if not all(isinstance(piece, _ARRAYS) for piece in pieces):
        raise ValueError(f"The observation space {space} is not supported. {_observation_advice(space)}")
    return env


@contextmanager
def advising(observation_space: spaces.Space, action_space: spaces.Space) -> Iterator[None]:
    """Each algorithm knows its spaces, and refuses others in its own words or in SB3's. This adds the way out."""
    if isinstance(observation_space, spaces.Tuple):
        raise ValueError(
            f"The observation space {observation_space} is not supported. {_observation_advice(observation_space)}"
        )
    if not isinstance(action_space, _ARRAYS):
        raise ValueError(f"The action space {action_space} is not supported. {_action_advice(action_space)}")
    try:
        yield
    except (ValueError, AssertionError, RuntimeError) as error:
        message, pieces = str(error).rstrip("."), parts(observation_space).values()
        if "Kernel size" in message and any(map(_is_small_picture, pieces)):
            message = f"A CNN only supports pictures of at least {MIN_PICTURE} pixels a side, got {observation_space}"
        if "support" not in message.lower():
            raise
        if str(action_space) in message and "observation" not in message:
            advice = _action_advice(action_space, message)
        elif any(str(piece) in message for piece in pieces):
            advice = _observation_advice(observation_space)
        else:
            raise
        raise ValueError(f"{message}. {advice}") from error
