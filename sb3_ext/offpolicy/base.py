"""The base of the off-policy algorithms."""

from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from sb3_ext.common.base import ExtAlgorithm
from sb3_ext.common.safeguards import OffPolicySafeguards
from sb3_ext.common.sb3_settings import AdjustableOffPolicy


class ExtOffPolicy(ExtAlgorithm, AdjustableOffPolicy, OffPolicySafeguards):
    """SB3's off-policy loop, safe to kill, continue and adjust. To build on a stock algorithm, list that after this class."""

    # SB3's buffer would store the scaled actions of an integer Box as integers.
    _takes_whole_numbers: ClassVar[bool] = False

    def _setup_model(self) -> None:
        space = self.action_space
        if isinstance(space, spaces.Box):
            width = space.high.astype(float) - space.low
            if not ((width > 0) & (width < np.finfo(np.float32).max)).all():
                raise ValueError(
                    f"{type(self).__name__} only supports actions whose bounds differ, by a finite amount, since it scales "
                    f"them to [-1, 1]. Got {space}."
                )
            if (
                np.issubdtype(space.dtype, np.integer)
                and not self._takes_whole_numbers
                and not hasattr(self, "_sb3_ext_format")
            ):
                raise ValueError(
                    f"{type(self).__name__} only supports real-valued actions, got {space}. Give the space a float type and "
                    "round in the environment, or use MBSAC."
                )
        if self._n_updates == 0:
            self._check_normalizer()
        super()._setup_model()

    def set_parameters(self, *args: Any, **kwargs: Any) -> None:
        super().set_parameters(*args, **kwargs)
        self._refilling = self._n_updates > 0
