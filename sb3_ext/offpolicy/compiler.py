"""Chooses between the eager and the compiled form of the functions that an update is made of."""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch as th

from sb3_ext.offpolicy.graphs import Graphs

# A cold compile of the SAC update takes about a minute of CPU time, and saves about 4 ms an update.
MIN_UPDATES_TO_COMPILE = 15_000
NOTICE = "compiling the update. That takes up to three minutes, and seconds once PyTorch has cached the result."
# Each network shape compiles anew, and a hyperparameter search tries many more than PyTorch's default of 8.
RECOMPILE_LIMIT = 256
# PyTorch's cache does not tell CPUs apart unless this is stated. Code cached on another kind then crashes or gives NaN.
VECTOR_BITS = {"AVX2": 256, "AVX512": 512}

Result = TypeVar("Result")
_COMPILER = threading.RLock()


@functools.cache
def _compiled_update(function: Callable[..., Result], on_cpu: bool) -> Callable[..., Result]:
    # At these sizes, calling the kernels from C++ instead of Python is a fifth of the time.
    options: dict[str, Any] = {"cpp_wrapper": on_cpu, "cpp.simdlen": VECTOR_BITS.get(th.backends.cpu.get_cpu_capability())}
    compiled = th.compile(function, fullgraph=True, dynamic=False, options=options)
    return th._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT)(compiled)


# Calls a function with its arguments, eagerly or compiled.
Run = Callable[..., Any]


def eagerly(function: Callable[..., Result], *arguments: Any) -> Result:
    """Stands in for an ``UpdateRunner`` where nothing is to be compiled."""
    return function(*arguments)


class UpdateRunner:
    """Calls functions of tensors.

    :param compiled: Whether to compile them. Turns false if the compiler fails and ``required`` is false.
    :param required: Raise when compiling fails, instead of going on eagerly.
    """

    def __init__(self, compiled: bool, required: bool, device: th.device) -> None:
        self.compiled = compiled
        self.required = required
        self.on_cpu = device.type == "cpu"
        self.graphs = Graphs(captures=device.type == "cuda")

    def __call__(self, function: Callable[..., Result], *arguments: Any) -> Result:
        if not self.compiled:
            return function(*arguments)
        try:
            # The compiler's state is global, and ``-optimize`` may train in several threads.
            with _COMPILER:
                return _compiled_update(function, self.on_cpu)(*arguments)
        # The compiler's failures share no narrower class: they range from its own to those of a full disk.
        except Exception as error:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            if self.required:
                raise RuntimeError(f"torch_compile=True, but compiling failed: {cause}. Use 'auto' or False.") from error
        # First, so that an error of the function itself is raised as it is, and not blamed on the compiler.
        result = function(*arguments)
        self.compiled = False
        warnings.warn(f"The update cannot be compiled here, so it runs eagerly: {cause}", stacklevel=2)
        return result
