"""Every change that this package makes to the Zoo, in memory. ``tests/zoo/test_patches.py`` pins what each relies on.

The Zoo is imported inside the functions, because importing it is what calls ``register``.
"""

import functools
import glob
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sb3_ext._registry import ALGORITHMS

# While ``sb3-ext train`` runs: the manager of every algorithm.
_common_manager: type | None = None


def register() -> None:
    """Add our algorithms, their configs and search spaces to the Zoo. Calling it again changes nothing."""
    from rl_zoo3 import exp_manager, utils
    from rl_zoo3.exp_manager import ExperimentManager
    from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
    from rl_zoo3.utils import ALGOS

    from sb3_ext.zoo.search_spaces import sample

    # Resolved first, so that a failure leaves the Zoo as it was.
    classes = {name: row.cls for name, row in ALGORITHMS.items()}
    for name, cls in classes.items():
        ALGOS[name] = cls
        HYPERPARAMS_SAMPLER[name] = functools.partial(sample, name)
        # The sampled names are the constructor's own.
        HYPERPARAMS_CONVERTER[name] = lambda sampled_params: dict(sampled_params)
    utils.get_latest_run_id = _latest_run_id(exp_manager.get_latest_run_id)
    ExperimentManager.__new__ = staticmethod(_new_manager)  # type: ignore[method-assign]


def _latest_run_id(original: Callable[[str, Any], int]) -> Any:
    """``enjoy`` reads a folder's name as a pattern, and so would find no run in one with brackets."""
    return lambda log_path, env_name: original(glob.escape(log_path), env_name)


def _new_manager(cls: type, args: Any = None, algo: str | None = None, *_: Any, **__: Any) -> Any:
    """``ExperimentManager(...)`` gives our subclass for our algorithms. Other people's subclasses stay theirs."""
    from rl_zoo3.exp_manager import ExperimentManager

    if cls is ExperimentManager and (algo in ALGORITHMS or _common_manager):
        from sb3_ext.zoo.manager import ResumableManager

        cls = _common_manager or ResumableManager
    return object.__new__(cls)


@contextmanager
def managing_stock_algorithms(manager: type | None = None) -> Iterator[None]:
    """Within this block, the Zoo's own algorithms get our manager too, or this subclass of it."""
    from sb3_ext.zoo.manager import ResumableManager

    global _common_manager
    register()
    _common_manager = manager or ResumableManager
    try:
        yield
    finally:
        _common_manager = None
