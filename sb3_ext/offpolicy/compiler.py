"""Chooses between the eager and the compiled form of the SAC update."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch as th
from torch import Tensor

from sb3_ext.offpolicy.update import sac_update

# A cold compile takes about a minute of CPU time, and saves about 4 ms an update.
MIN_UPDATES_TO_COMPILE = 15_000
# Each network shape compiles anew, and a hyperparameter search tries many more than PyTorch's default of 8.
RECOMPILE_LIMIT = 256


@functools.cache
def _compiled_update(on_cpu: bool) -> Callable[..., Tensor]:
    # At these sizes, calling the kernels from C++ instead of Python is a fifth of the time.
    return th.compile(sac_update, fullgraph=True, dynamic=False, options={"cpp_wrapper": on_cpu})


class UpdateRunner:
    """Calls ``sac_update``.

    :param compiled: Whether to compile it. Turns false if the compiler fails and ``required`` is false.
    :param required: Raise when compiling fails, instead of going on eagerly.
    """

    def __init__(self, compiled: bool, required: bool, device: th.device) -> None:
        self.compiled = compiled
        self.required = required
        self.on_cpu = device.type == "cpu"

    def run(self, calls: list[tuple[Any, ...]]) -> list[Tensor]:
        """One update for each tuple of arguments, in order."""
        results: list[Tensor] = []
        if self.compiled:
            update = _compiled_update(self.on_cpu)
            try:
                with th._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT):
                    for arguments in calls:
                        results.append(update(*arguments))
            except th._dynamo.exc.TorchDynamoException as error:
                cause = str(error).splitlines()[0]
                if self.required:
                    raise RuntimeError(f"torch_compile=True, but compiling failed: {cause}. Use 'auto' or False.") from error
                warnings.warn(f"The update cannot be compiled here, so it runs eagerly: {cause}", stacklevel=2)
                self.compiled = False
        return results + [sac_update(*arguments) for arguments in calls[len(results) :]]
