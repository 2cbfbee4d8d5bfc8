"""Runs an exported graph beside ``predict``."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from sb3_ext.common.extras import import_extra
from sb3_ext.export.graph import Deployed

# The graph is tried on batches of these sizes, over this many steps.
TRIED_BATCHES, N_TRIED_STEPS = (1, 47), 4
# An action may be off by this share of how much it varies, and by this share of its size for rounding.
TOLERANCE, ROUNDING = 2e-3, 1e-5
# Rounding may tip a close choice between actions or options, in this many of the tried episodes.
MAX_WRONG = 2


def example(module: Deployed, n: int, rng: np.random.Generator) -> tuple[dict[str, np.ndarray], Any]:
    """The graph's inputs, at the start of an episode; and the observations to give to ``predict``."""
    raw, seen = module.inputs.sample(n, rng)
    given = dict(zip(module.input_names, raw.values(), strict=False))
    given |= {"state": np.zeros((n, sum(module.state_sizes)), np.float32), "episode_start": np.ones(n, bool)}
    given["action_masks"] = rng.random((n, module.n_masks)) < 0.7
    return {name: given[name] for name in module.input_names}, seen.get("", seen)


def _both_act(session: Any, module: Deployed, predictor: Any, n: int) -> tuple[np.ndarray, np.ndarray]:
    """The graph's actions and the expected ones, each as (episodes, steps, ...)."""
    rng, used = np.random.default_rng(n), {node.name for node in session.get_inputs()}
    following: list[np.ndarray] = []
    state, pairs = None, []
    for step in range(N_TRIED_STEPS):
        given, seen = example(module, n, rng)
        starts = (step == 0) | (rng.random(n) < 0.25)
        given |= {"episode_start": starts} | dict(zip(["state"], following, strict=False))
        masks = {"action_masks": given["action_masks"]} if module.n_masks else {}
        expected, state = predictor.predict(seen, state, starts, deterministic=True, **masks)
        try:
            actions, *following = session.run(None, {name: array for name, array in given.items() if name in used})
        except Exception as error:
            raise ValueError(f"This policy cannot be exported: its graph fails on a batch of {n} ({error})") from error
        if actions.shape != expected.shape:
            raise ValueError(
                f"This policy cannot be exported: its graph gives the shape {actions.shape} for {expected.shape}."
            )
        pairs.append((actions, expected))
    actions, expected = (np.stack(side, 1) for side in zip(*pairs, strict=True))
    return actions, expected


def _tolerance(policy: BasePolicy, expected: np.ndarray, dtype: Any) -> Any:
    """It follows the actions that the policy takes. Their bounds may be far wider."""
    space = policy.action_space
    if not isinstance(space, spaces.Box):
        return 0
    # A squashed action is rounded in proportion to its bounds.
    scale = space.high - space.low if policy.squash_output else np.minimum(np.abs(expected).max(), space.high - space.low)
    return TOLERANCE * expected.std((0, 1)) + ROUNDING * scale + 4 * np.finfo(dtype).eps * np.abs(expected)


def check(content: bytes, module: Deployed, predictor: Any) -> None:
    """Raise unless the graph acts as ``predictor.predict`` does."""
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise ValueError(f"This policy cannot be exported: onnxruntime does not take its graph ({error})") from error
    pairs = [_both_act(session, module, predictor, n) for n in TRIED_BATCHES]
    actions, expected = (np.concatenate(side) for side in zip(*pairs, strict=True))
    is_right = np.abs(actions - expected.astype(float)) <= _tolerance(module.policy, expected.astype(float), actions.dtype)
    if np.sum(~is_right.reshape(len(actions), -1).all(1)) > MAX_WRONG:
        raise ValueError("This policy cannot be exported: its graph does not give the actions that predict does.")
