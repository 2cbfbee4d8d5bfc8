"""Every change that this package makes to the Zoo, in memory. ``tests/zoo/test_patches.py`` pins what each relies on.

The Zoo is imported inside the functions, because importing it is what calls ``register``.
"""

import functools
import glob
import inspect
import os
import warnings
from pathlib import Path
from typing import Any

from sb3_ext._registry import ALGORITHMS
from sb3_ext.zoo.names import is_ours

# The model that ``enjoy`` or ``record_video`` has picked, by the folder of its run's settings.
_picked_models: dict[str, str] = {}


def register() -> None:
    """Add our algorithms, their configs and search spaces to the Zoo. A name that is taken stays as it is."""
    import rl_zoo3
    from rl_zoo3 import exp_manager, utils
    from rl_zoo3.exp_manager import ExperimentManager
    from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
    from rl_zoo3.utils import ALGOS

    from sb3_ext.zoo.search_spaces import sample

    # Resolved first, so that a failure leaves the Zoo as it was.
    classes = {name: row.cls for name, row in ALGORITHMS.items()}
    for name, cls in classes.items():
        ALGOS.setdefault(name, cls)
        if not is_ours(name):
            continue
        HYPERPARAMS_SAMPLER[name] = functools.partial(sample, name)
        # The sampled names are the constructor's own.
        HYPERPARAMS_CONVERTER[name] = lambda sampled_params: dict(sampled_params)
    # ``enjoy`` reads a folder's name as a pattern, and so would find no run in one with brackets.
    utils.get_latest_run_id = lambda log_path, env_name: exp_manager.get_latest_run_id(glob.escape(log_path), env_name)
    utils.get_model_path = _noting_model(inspect.unwrap(utils.get_model_path))
    rl_zoo3.create_test_env = utils.create_test_env = _with_own_statistics(inspect.unwrap(utils.create_test_env))
    ExperimentManager.__new__ = staticmethod(_new_manager)  # type: ignore[method-assign]
    for name in classes:
        if not is_ours(name):
            theirs = f"{ALGOS[name].__module__}.{ALGOS[name].__name__}"
            warnings.warn(f"--algo {name} stays {theirs}. Import sb3_ext.{classes[name].__name__} to use ours.", stacklevel=2)


def _noting_model(original: Any) -> Any:
    @functools.wraps(original)
    def get_model_path(exp_id: int, folder: str, algo: str, env_name: str, *args: Any, **kwargs: Any) -> Any:
        found = _, model_path, log_path = original(exp_id, folder, algo, env_name, *args, **kwargs)
        _picked_models[os.path.join(log_path, env_name)] = model_path
        return found

    return get_model_path


def _with_own_statistics(original: Any) -> Any:
    """The Zoo would give a run's final statistics to its best model and its early ones, too."""

    @functools.wraps(original)
    def create_test_env(*args: Any, **kwargs: Any) -> Any:
        from sb3_ext.checkpoint.warm_starting import saved_beside
        from sb3_ext.zoo.saved_runs import as_policy_sees

        model = Path(_picked_models.pop(kwargs.get("stats_path") or "", ""))
        # A stock run of the Zoo's own is played as it always was.
        is_resumable = (model.parent / "checkpoints").is_dir() or (model.parent / "best_model_vecnormalize.pkl").is_file()
        own = saved_beside(model, "vecnormalize") if model.name and is_resumable else None
        if own is None or own.name == "vecnormalize.pkl":
            return original(*args, **kwargs)
        return as_policy_sees(original(*args, **kwargs | {"stats_path": None}), own, kwargs["hyperparams"])

    return create_test_env


def _new_manager(cls: type, args: Any = None, algo: str | None = None, *_: Any, **__: Any) -> Any:
    """``ExperimentManager(...)`` gives our subclass for our algorithms. Other people's subclasses stay theirs."""
    from rl_zoo3.exp_manager import ExperimentManager

    if cls is ExperimentManager and is_ours(algo):
        from sb3_ext.zoo.manager import ResumableManager

        cls = ResumableManager
    return object.__new__(cls)
