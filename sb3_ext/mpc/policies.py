"""A planner's policy, which only carries its window of the past."""

from collections.abc import Sequence
from typing import Any

from gymnasium import spaces
from torch import Tensor

from sb3_ext.world.policy import WindowPolicy


class MPCPolicy(WindowPolicy):
    """It has no weights, and cannot act without its ``MPC``.

    :param window: How many past observations and actions it sees. The algorithm sets it.
    :param max_action_change: The most that an action may move in a step. The algorithm sets it.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Any,
        window: Sequence[int] = (0, 1),
        max_action_change: float | Sequence[float] | None = None,
    ) -> None:
        # A plan starts from the last action.
        super().__init__(observation_space, action_space, (window[0], max(window[1], 1)), max_action_change)

    def decide(self, state: Tensor, deterministic: bool) -> Tensor:
        """The last action, which the plan replaces."""
        return self.window.last_action(state)[0]

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False, guard: Any = None
    ) -> Any:
        """Only for ``MPC.predict``."""
        if guard is None:
            raise ValueError("MPC plans on its model, and its policy alone cannot act. Call the model's own predict.")
        return super().predict(observation, state, episode_start, deterministic, guard)
