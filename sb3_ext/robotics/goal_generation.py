"""On a task with one fixed goal, explores toward the nearest point to it that has been reached."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ext.common.spaces import parts
from sb3_ext.envs.wrappers import StepResult


class ExplorationGoal(gym.Wrapper):
    """Shows and rewards another goal, once ``ClosestGoalCallback`` sets one. An evaluation's copy is never given one.

    ``is_success`` and the episode's end stay those of the true goal.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        if not {"achieved_goal", "desired_goal"} <= parts(env.observation_space).keys():
            raise ValueError(f"ExplorationGoal needs achieved_goal and desired_goal, got {env.observation_space}.")
        self.goal: np.ndarray | None = None
        self.next_goal: np.ndarray | None = None

    def set_exploration_goal(self, goal: np.ndarray | None) -> None:
        """It holds from the next episode. None is the true goal."""
        self.next_goal = goal

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return self.env.get_wrapper_attr("compute_reward")(achieved_goal, desired_goal, info)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        self.goal = self.next_goal
        return obs if self.goal is None else obs | {"desired_goal": self.goal}, info

    def step(self, action: Any) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(action)
        info = info | {"achieved_goal": np.array(obs["achieved_goal"]), "true_goal": np.array(obs["desired_goal"])}
        if self.goal is not None:
            obs, reward = obs | {"desired_goal": self.goal}, float(self.compute_reward(obs["achieved_goal"], self.goal, info))
        return obs, reward, terminated, truncated, info


class ClosestGoalCallback(BaseCallback):
    """Makes the achieved goal nearest to the true one the goal of training, until one counts as reaching it.

    :param steps: Choose among "all" steps, or among the "final" steps of episodes.
    """

    def __init__(self, steps: str = "all") -> None:
        super().__init__()
        if steps not in ("all", "final"):
            raise ValueError(f'steps must be "all" or "final", got {steps!r}')
        self.steps, self.distance = steps, math.inf
        self.true_goal: np.ndarray | None = None

    def _init_callback(self) -> None:
        if not self.training_env.has_attr("set_exploration_goal"):
            raise ValueError("ClosestGoalCallback needs the environment to be wrapped in sb3_ext.robotics.ExplorationGoal.")

    def _on_step(self) -> bool:
        for info, done in zip(self.locals["infos"], self.locals["dones"], strict=True):
            if self.true_goal is None:
                self.true_goal = info["true_goal"]
            if not np.array_equal(info["true_goal"], self.true_goal):
                raise ValueError(f"Goal generation needs a fixed goal, but {self.true_goal} became {info['true_goal']}.")
            if done or self.steps == "all":
                self._consider(info)
        if self.distance < math.inf:
            self.logger.record("goals/closest_distance", self.distance)
        return True

    def _consider(self, info: dict[str, Any]) -> None:
        achieved, true, env = info["achieved_goal"], info["true_goal"], self.training_env
        if (distance := float(np.linalg.norm(achieved - true))) < self.distance:
            self.distance = distance
            there, at_goal = (env.env_method("compute_reward", goal, true, info, indices=0)[0] for goal in (achieved, true))
            env.env_method("set_exploration_goal", None if there >= at_goal else achieved)
