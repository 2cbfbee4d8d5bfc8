"""Writes a model's deterministic policy as an ONNX file."""

import contextlib
import copy
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.common.copying import forget_distributions
from sb3_ext.common.extras import import_extra
from sb3_ext.common.files import atomic_write
from sb3_ext.export.checking import check, example
from sb3_ext.export.graph import Deployed
from sb3_ext.export.inputs import Inputs
from sb3_ext.export.wrappers import check_wrappers, find_statistics

EXPORT_FORMAT = 2
# The version of ONNX's file format that came with this set of operators.
OPSET, IR_VERSION = 18, 8
TRACED_BATCH = 5


@contextlib.contextmanager
def _exporting() -> Iterator[None]:
    """Quiet, since the check says whether any of the exporter's doubts matter; and without what a graph cannot hold."""
    distribution, level = th.distributions.Distribution, logging.root.manager.disable
    is_validated, is_fused = distribution._validate_args, th.backends.mha.get_fastpath_enabled()
    distribution.set_default_validate_args(False)
    th.backends.mha.set_fastpath_enabled(False)
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()), th.no_grad():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
        th.backends.mha.set_fastpath_enabled(is_fused)
        distribution.set_default_validate_args(is_validated)


def _trace(module: Deployed) -> Any:
    tensors = tuple(map(th.as_tensor, example(module, TRACED_BATCH, np.random.default_rng(0))[0].values()))
    options: dict[str, Any] = {"input_names": module.input_names, "output_names": module.output_names}
    with _exporting():
        try:
            traced = th.export.export(module, tensors, dynamic_shapes=(tuple({0: th.export.Dim.DYNAMIC} for _ in tensors),))
            program: Any = th.onnx.export(traced, opset_version=OPSET, verbose=False, **options)
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__ is not None:
                cause = cause.__cause__
            raise ValueError(f"This policy cannot be exported: {str(cause).strip().partition(chr(10))[0]}") from error
    graph = program.model_proto
    for value in (*graph.graph.input, *graph.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    # The exporter notes each node's source line, with the paths of this machine. Only such notes need its newer format.
    for part in (graph.graph, *graph.graph.node, *graph.graph.input, *graph.graph.output, *graph.graph.value_info):
        del part.metadata_props[:]
    graph.ir_version = IR_VERSION
    return graph


def export_onnx(
    model: BaseAlgorithm, path: str | Path, vec_normalize: VecNormalize | str | Path | Literal[False] | None = None
) -> None:
    """Write the deterministic policy of any model, ours or stock, with its normalisation and action scaling inside.

    The input ``obs`` is a batch of raw observations, or ``obs.KEY`` for each entry of a Dict, and the output is ``action``.
    A policy with a state also takes ``state`` and ``episode_start``, and gives ``next_state``. One that masks its actions
    takes ``action_masks``. Nothing is written unless the file agrees with ``predict``.

    :param vec_normalize: The statistics, or their file, for a model that was loaded without its ``VecNormalize``. False
        says that a stock model saw raw observations.
    :param model: The model to export.
    :param path: The file to write.
    """
    onnx, _ = import_extra("onnx", "onnx"), import_extra("onnxscript", "onnx")
    check_wrappers(model)
    getattr(model, "check_export", lambda: None)()
    inputs = Inputs(model, find_statistics(model, vec_normalize))
    forget_distributions(model.policy)
    policy = copy.deepcopy(model.policy).to("cpu").requires_grad_(False).eval()
    # Tracing leaves its stand-ins for tensors in the policy's distributions, so it gets a copy of its own.
    graph = _trace(Deployed(copy.deepcopy(policy), inputs).eval())
    onnx.helper.set_model_props(graph, {"sb3_ext_format": str(EXPORT_FORMAT), "algorithm": type(model).__name__})
    # A GPU rounds too coarsely to be compared with, and a model with limits predicts through its shield.
    is_shielded = hasattr(model, "_has_limits") and model._has_limits()
    predictor = model if model.device.type == "cpu" and not is_shielded else policy
    check(content := graph.SerializeToString(), Deployed(policy, inputs), predictor)
    with atomic_write(Path(path)) as file:
        file.write(content)
    if inputs.n_frames > 1 and all(inputs.spaces[key].contains(np.zeros_like(inputs.spaces[key].low)) for key in inputs.axes):
        warnings.warn(
            "The file takes the oldest frames of a stack to lie before the episode's start if all their numbers are exactly "
            "0. If your task can give such an observation, pass 1e-30 for one of its numbers.",
            stacklevel=2,
        )
