"""Finds the ``VecNormalize`` that a policy was trained behind, and any other wrapper that changes its observations."""

import copy
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common import vec_env
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_pkl
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize, VecTransposeImage

from sb3_ext.common.normalization import ObservationStatistics, require_statistics
from sb3_ext.common.pipeline import env_layers
from sb3_ext.common.spaces import parts
from sb3_ext.export.inputs import random_observations

ADVICE = (
    "Pass their statistics as vec_normalize (--vec-normalize FILE). "
    "If it saw raw observations, pass vec_normalize=False (--raw-observations)."
)
N_PROBES = 4
_KNOWN = (vec_env.VecCheckNan, vec_env.VecFrameStack, vec_env.VecMonitor, VecTransposeImage, vec_env.VecVideoRecorder)


class _Probe(VecEnvWrapper):
    """Gives random observations in place of an environment, which stays where it is."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self.rng = np.random.default_rng(0)

    def reset(self) -> Any:
        self.given = random_observations(self.observation_space, self.num_envs, self.rng)
        return copy.deepcopy(self.given)

    def step_wait(self) -> Any:
        return self.reset(), np.zeros(self.num_envs), np.zeros(self.num_envs, bool), [{} for _ in range(self.num_envs)]

    def step_async(self, actions: np.ndarray) -> None:
        pass


def _changes_observations(wrapper: VecEnvWrapper) -> bool:
    """Of a user's wrapper, a copy is tried. One that cannot be tried is taken to change them."""
    if isinstance(wrapper, VecNormalize):
        return any(getattr(type(wrapper), name) != getattr(VecNormalize, name) for name in ("normalize_obs", "_normalize_obs"))
    probe, tried = _Probe(wrapper.venv), object.__new__(type(wrapper))
    try:
        # SB3's wrappers cannot be copied whole: they look for what they lack in the wrapper beneath.
        kept = {id(wrapper): tried, id(wrapper.venv): probe, id(wrapper.class_attributes): wrapper.class_attributes}
        vars(tried).update(copy.deepcopy(vars(wrapper), kept))
        for step in range(N_PROBES):
            seen = tried.step(np.stack([tried.action_space.sample()] * tried.num_envs))[0] if step else tried.reset()
            np.testing.assert_equal(parts(seen), parts(probe.given))
    except Exception:
        return True
    return False


def check_wrappers(model: BaseAlgorithm) -> None:
    """The file stands in for ``VecNormalize`` and the order of channels, so nothing unknown may come after those."""
    (*wrappers, base), changing, n_normalizers = env_layers(model.env), [], 0
    for env in wrappers:
        if type(env) not in _KNOWN and _changes_observations(env):
            changing.append(type(env).__name__)
        n_normalizers += (normalizes := isinstance(env, VecNormalize) and env.norm_obs)
        if n_normalizers > 1 or (changing and (normalizes or isinstance(env, VecTransposeImage))):
            raise ValueError(
                f"This policy cannot be exported: the wrapper {changing[0] if changing else 'VecNormalize'} seems to change "
                f"its observations after {type(env).__name__}. If it does not, load the model without an environment."
            )
    if base is not None and any(base.env_is_wrapped(gym.ObservationWrapper)):
        changing.append("the environment's ObservationWrapper")
    if changing:
        warnings.warn(f"The file does not hold {changing[0]}. Give it observations as that wrapper does.", stacklevel=3)


def find_statistics(model: BaseAlgorithm, given: VecNormalize | str | Path | bool | None) -> ObservationStatistics:
    """:param given: As ``export_onnx``'s ``vec_normalize``."""
    normalizer: Any = load_from_pkl(given) if isinstance(given, str | Path) else given
    if not (normalizer is None or normalizer is False or isinstance(normalizer, VecNormalize)):
        raise ValueError(f"vec_normalize must be a VecNormalize, its file or False, but holds a {type(normalizer).__name__}.")
    if normalizer is None:
        found = (layer for layer in env_layers(model.env) if isinstance(layer, VecNormalize) and layer.norm_obs)
        normalizer = next(found, model.get_vec_normalize_env())
    # One that has filled its replay buffer here shows by its environment what it saw.
    is_trained_here = hasattr(model, "_logger") and (buffer := getattr(model, "replay_buffer", None)) and buffer.size() > 0
    require_statistics(vars(model), False if normalizer is None and is_trained_here else normalizer, ADVICE)
    return ObservationStatistics(normalizer or None)
