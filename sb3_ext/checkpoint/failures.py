"""Notices an exception in training, of which SB3 tells no callback."""

from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ext.common.normalization import ObservationStatistics
from sb3_ext.common.patching import Patch

_PHASES = ("collect_rollouts", "train", "_do_one_update", "dump_logs")


class FailureWatch(Patch):
    """Until ``release``, an exception in a phase of the model, or at the end of training, calls ``on_failure``."""

    def __init__(self, model: BaseAlgorithm, callback: BaseCallback, on_failure: Callable[[], None]) -> None:
        def watched(phase: Callable[..., Any]) -> Callable[..., Any]:
            def run(*args: Any, **kwargs: Any) -> Any:
                try:
                    return phase(*args, **kwargs)
                except Exception:
                    on_failure()
                    raise
                except BaseException:
                    self.release()
                    raise

            return run

        super().__init__(model, **{name: watched(getattr(model, name)) for name in _PHASES if hasattr(model, name)})
        self._of_callback = vars(callback)
        self._of_callback["on_training_end"] = watched(callback.on_training_end)

    def release(self) -> None:
        super().release()
        self._of_callback.pop("on_training_end", None)


def is_worth_saving(model: BaseAlgorithm) -> bool:
    """False if NaN has reached the weights or the statistics, so that the checkpoint before is the better one."""
    normalizer = model.get_vec_normalize_env()
    statistics = [deviation for _, deviation, _ in ObservationStatistics(normalizer).scales().values()]
    if normalizer is not None and normalizer.norm_reward:
        statistics.append(normalizer.ret_rms.var)
    return all(np.isfinite(part).all() for part in statistics) and all(w.isfinite().all() for w in model.policy.parameters())
