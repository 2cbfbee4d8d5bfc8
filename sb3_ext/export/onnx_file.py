"""Writes a model's deterministic policy as an ONNX file, and checks the file against ``predict``."""

import copy
import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.save_util import load_from_pkl
from stable_baselines3.common.vec_env import VecNormalize, VecTransposeImage

from sb3_ext.common.copying import forget_distributions
from sb3_ext.common.extras import import_extra
from sb3_ext.common.files import atomic_write
from sb3_ext.common.normalization import ObservationStatistics, normalizes_observations
from sb3_ext.common.pipeline import ObservationPipeline
from sb3_ext.common.spaces import parts, stack
from sb3_ext.export.graph import Deployed, normalize

EXPORT_FORMAT = 1
OPSET = 17
# The file is traced on a batch of one size and tried on another, over this many steps.
TRACED_BATCH, TRIED_BATCH, N_TRIED_STEPS = 2, 23, 4
# Rounding may tip a close choice between discrete actions.
TOLERANCE, MAX_SHARE_WRONG = 1e-3, 0.05


def _input_spaces(model: BaseAlgorithm) -> tuple[dict[str, spaces.Space], set[str]]:
    """Pictures go in as the environment gives them, if the model has one to ask."""
    found, transposed = parts(model.observation_space), set()
    for layer in [] if model.env is None else ObservationPipeline(model.env).layers[:1]:
        if isinstance(layer, VecTransposeImage) and not layer.skip:
            found = parts(layer.venv.observation_space)
            transposed = {key for key, space in found.items() if is_image_space(space)}
    return found, transposed


def _samples(found: dict[str, Any], statistics: ObservationStatistics, n: int, seed: int) -> list[np.ndarray]:
    batches, scales, rng = [], statistics.scales(), np.random.default_rng(seed)
    for key, space in copy.deepcopy(found).items():
        space.seed(seed)
        if key in scales:
            mean, deviation = (np.resize(part, space.shape) for part in scales[key][:2])
            batch = rng.normal(mean, deviation, (n, *mean.shape))
        else:
            batch = stack([space.sample() for _ in range(n)])
        if batch.dtype.kind == "f":
            batch = batch.clip(-1e6, 1e6).astype(np.float32)
        batches.append(batch if isinstance(space, spaces.Box) else batch.astype(np.int64))
    return batches


def _check(content: bytes, module: Deployed, found: dict[str, spaces.Space], names: list[str]) -> None:
    """A trace keeps only the path that it took, and turns whatever goes through NumPy into a constant."""
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    used = {node.name for node in session.get_inputs()}
    policy, state, flat, wrong = module.policy, None, np.zeros((TRIED_BATCH, sum(module.state_sizes)), np.float32), []
    space = policy.action_space
    tolerance = TOLERANCE * np.minimum(space.high - space.low, 1e6) if isinstance(space, spaces.Box) else 0
    for step in range(N_TRIED_STEPS):
        raw, starts = _samples(found, module.statistics, TRIED_BATCH, step + 1), np.arange(TRIED_BATCH) % (step + 1) == 0
        given = dict(zip(names, [*raw, flat, starts], strict=False))
        try:
            actions, *following = session.run(None, {name: array for name, array in given.items() if name in used})
        except Exception as error:
            raise ValueError(
                f"This policy cannot be exported: its graph fails on a batch of another size ({error})"
            ) from error
        tensors = dict(zip(found, map(th.as_tensor, raw), strict=True))
        seen = {key: part.numpy() for key, part in parts(normalize(module.statistics, tensors.get("", tensors))).items()}
        expected, state = policy.predict(seen.get("", seen), state, starts, deterministic=True)
        wrong.append(actions.shape != expected.shape or np.mean(~(np.abs(actions - expected) <= tolerance)))
        flat = following[0] if following else flat
    if np.mean(wrong) > MAX_SHARE_WRONG or not used >= set(names[: len(found)]):
        raise ValueError("This policy cannot be exported: its graph does not give the actions that predict does.")


def export_onnx(model: BaseAlgorithm, path: str | Path, vec_normalize: VecNormalize | str | Path | None = None) -> None:
    """Write the deterministic policy of any model, ours or stock, with its normalisation and action scaling inside.

    The input ``obs`` is a batch of raw observations, or ``obs.KEY`` for each entry of a Dict, and the output is ``action``.
    A policy with a state also takes ``state`` and ``episode_start``, and gives ``next_state``. Nothing is written unless
    the file agrees with ``predict``.

    :param vec_normalize: The statistics, or their file, for a model that was loaded without its ``VecNormalize``.
    :param model: The model to export.
    :param path: The file to write.
    """
    onnx = import_extra("onnx", "onnx")
    normalizer: Any = load_from_pkl(vec_normalize) if isinstance(vec_normalize, str | Path) else vec_normalize
    normalizer = normalizer or model.get_vec_normalize_env()
    if getattr(model, "_expects_normalized_obs", False) and not normalizes_observations(normalizer):
        raise ValueError("This policy was trained on normalised observations. Pass their statistics as vec_normalize.")
    forget_distributions(model.policy)
    policy = copy.deepcopy(model.policy).to("cpu").requires_grad_(False)
    found, transposed = _input_spaces(model)
    module = Deployed(policy, ObservationStatistics(normalizer), transposed).eval()
    inputs = [th.as_tensor(batch) for batch in _samples(found, module.statistics, TRACED_BATCH, 0)]
    names, outputs = [f"obs.{key}".removesuffix(".") for key in found], ["action"]
    if module.state_sizes:
        inputs += [th.zeros(TRACED_BATCH, sum(module.state_sizes)), th.zeros(TRACED_BATCH, dtype=th.bool)]
        names, outputs = [*names, "state", "episode_start"], [*outputs, "next_state"]
    options: dict[str, Any] = {"f": (traced := io.BytesIO()), "input_names": names, "output_names": outputs}
    options |= {"dynamic_axes": {name: {0: "batch"} for name in names + outputs}, "opset_version": OPSET, "dynamo": False}
    with warnings.catch_warnings(), th.no_grad():
        # The check below says whether any of the tracer's doubts matter.
        warnings.simplefilter("ignore")
        th.onnx.export(module, tuple(inputs), **options)
    graph = onnx.load_from_string(traced.getvalue())
    onnx.helper.set_model_props(graph, {"sb3_ext_format": str(EXPORT_FORMAT), "algorithm": type(model).__name__})
    _check(content := graph.SerializeToString(), module, found, names)
    with atomic_write(Path(path)) as file:
        file.write(content)
