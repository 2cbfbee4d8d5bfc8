"""Several of ArmReach's arms in one environment, since the Zoo builds all of a run's environments alike."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_ext.envs.arm_reach import ArmReachEnv
from sb3_ext.envs.wrappers import NameTask, PadAction, PadObservation, StepResult

MAX_JOINTS = 6
ARMS = {
    "train": (
        (0.2, 0.2, 0.2, 0.2),
        (0.15, 0.28, 0.22, 0.15),
        (0.16, 0.16, 0.16, 0.16, 0.16),
        (0.12, 0.24, 0.2, 0.12, 0.12),
        (0.14, 0.14, 0.13, 0.13, 0.13, 0.13),
        (0.1, 0.22, 0.18, 0.1, 0.1, 0.1),
    ),
    "unseen": ((0.25, 0.15, 0.3, 0.2), (0.1, 0.3, 0.1, 0.1, 0.1), (0.22, 0.2, 0.1, 0.16, 0.16, 0.08)),
}


class MultiArmReachEnv(gym.Env):
    """Each episode has the next arm, padded to 6 joints. ``info["task"]`` names it.

    :param arms: "train", "unseen", or each arm's link lengths.
    """

    metadata = ArmReachEnv.metadata

    def __init__(self, arms: str | Sequence[Sequence[float]] = "train", render_mode: str | None = None) -> None:
        chosen = ARMS.get(arms) if isinstance(arms, str) else arms
        if not chosen:
            raise ValueError(f'arms must be "train", "unseen" or a list of lists of link lengths, got {arms!r}')
        self.render_mode = render_mode
        self.arms: list[gym.Env] = []
        for index, lengths in enumerate(chosen):
            arm = PadObservation(ArmReachEnv(link_lengths=lengths, render_mode=render_mode), 3 + 3 * MAX_JOINTS)
            self.arms.append(NameTask(PadAction(arm, MAX_JOINTS), f"arm_{index}_{len(lengths)}_joints"))
        self.observation_space, self.action_space = self.arms[0].observation_space, self.arms[0].action_space
        self.index, self.episode_seed = -1, 0
        self.actions: list[np.ndarray] = []

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return self.arms[0].get_wrapper_attr("compute_reward")(achieved_goal, desired_goal, info)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.index = (self.index + 1 if seed is None else seed) % len(self.arms)
        self.episode_seed, self.actions = int(self.np_random.integers(2**31)), []
        return self.arms[self.index].reset(seed=self.episode_seed)

    def step(self, action: np.ndarray) -> StepResult:
        self.actions.append(np.array(action))
        return self.arms[self.index].step(action)

    def render(self) -> Any:
        return self.arms[self.index].render()

    def get_checkpoint_state(self) -> tuple[int, int, list[np.ndarray]]:
        """An arm is deterministic, so its episode can be played again."""
        return self.index, self.episode_seed, list(self.actions)

    def set_checkpoint_state(self, state: tuple[int, int, list[np.ndarray]]) -> None:
        self.index, self.episode_seed, self.actions = state[0], state[1], []
        self.arms[self.index].reset(seed=self.episode_seed)
        for action in state[2]:
            self.step(action)
