"""Learning from a teacher: who is asked, what it has said, and which rules have done best."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import Tensor

from sb3_ext.common.clone_evidence import N_TRIAL_EPISODES
from sb3_ext.common.feedback import ControllerBank, make_controller
from sb3_ext.common.stopping import Stateless
from sb3_ext.robotics.controllers import Controller

# A longer episode counts in stretches of this many steps.
MAX_STRETCH = 1000
# Rules that lead may have been lucky, so their trial goes on to one of these two.
WINNING_EPISODES, WINNING_STEPS = 32, 10_000
# The lessons that are kept from between two fits, however long that was, and of all.
NEW_LESSONS, MAX_LESSONS = 2000, 20_000
# The share of the steps between trials that the teacher takes while it is imitated.
TEACHER_SHARE = 0.5


class Teacher:
    """:param source: An SB3 model, its ``.zip`` file, a Zoo run's folder, or a controller of one environment."""

    def __init__(self, source: Any, n_envs: int, observation_space: spaces.Space, action_space: Any) -> None:
        if isinstance(source, str) and Path(f"{source}.zip").expanduser().is_file():
            source = f"{source}.zip"
        elif isinstance(source, str) and (folder := Path(source).expanduser()).is_dir():
            runs = [f"{file.parent}.zip" for file in folder.glob("*/args.yml")]
            if not runs:
                raise ValueError(f"teacher: {folder} is not a Zoo run's folder, such as logs/sac/Pendulum-v1_1.")
            source = runs[0]
        self.n_envs, self.shape, self.space = n_envs, observation_space.shape or (), action_space
        self.ask: Controller | ControllerBank
        if isinstance(source, BaseAlgorithm) or (isinstance(source, str) and source.endswith(".zip")):
            self.ask = Controller(source, action_space.shape, "teacher")
            self.ask(np.zeros((2, *self.shape), np.float32))
        else:
            self.ask = ControllerBank(make_controller(source, "teacher"), n_envs, action_space.shape, "teacher")

    def __call__(self, states: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """(environments, d) actions within the bounds, for one step's raw states and where episodes start with it."""
        if isinstance(self.ask, ControllerBank):
            self.ask.reset(starts)
        actions = self.ask(states.reshape(-1, *self.shape))
        return actions.clip(self.space.low, self.space.high).reshape(len(actions), -1)

    def step_in(self, actions: np.ndarray, advice: np.ndarray, log_std: Tensor) -> np.ndarray:
        """The rules' actions, of which some are replaced by the teacher's, with the same noise."""
        noisy = np.random.normal(advice, log_std.detach().exp().cpu().numpy())
        mixed = np.where(np.random.rand(len(actions), 1) < TEACHER_SHARE, noisy, actions.reshape(advice.shape))
        return mixed.reshape(actions.shape).clip(self.space.low, self.space.high).astype(actions.dtype)


def verdict(trial: np.ndarray, to_beat: float) -> float | None:
    """The mean return, or None if the trial must go on. Each environment counts as many episodes, lest short ones prevail.

    :param trial: (2, steps, environments): the rewards, and where episodes end.
    """
    rewards, dones = trial
    returns: list[list[float]] = []
    for paid, ends in zip(rewards.T, dones.T, strict=True):
        returns.append([])
        start = 0
        while ends[start : start + MAX_STRETCH].any() or start + MAX_STRETCH <= len(ends):
            length = min([*np.flatnonzero(ends[start : start + MAX_STRETCH]) + 1, MAX_STRETCH])
            returns[-1].append(paid[start : start + length].sum())
            start += length
    n_each = min(map(len, returns))
    if (counted := np.array([own[:n_each] for own in returns])).size < N_TRIAL_EPISODES:
        return None
    is_settled = counted.mean() < to_beat or counted.size >= WINNING_EPISODES or rewards.size >= WINNING_STEPS
    return counted.mean().item() if is_settled else None


def _some(rows: np.ndarray, most: int, odds: np.ndarray | float = 1.0) -> np.ndarray:
    return rows[np.argsort(np.random.exponential(size=len(rows)) / odds)[:most]]


@dataclass
class Course:
    """What a model with a teacher keeps, and saves. A lesson is a row of a raw state and the teacher's action.

    :param new_lessons: Those of each rollout since the last fit, and by how much the rules missed each.
    :param trial: The rewards and ends of the rollouts in which the rules have been held still, or None between trials.
    :param trial_length: The rollouts that the last one took.
    :param n_practices: The rollouts since then.
    :param n_failures: The trials since the last that beat the best.
    :param learner: The rules that the best ones replaced when ``learn`` ended.
    """

    imitates: bool = True
    lessons: np.ndarray | None = None
    new_lessons: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    trial: list[np.ndarray] | None = None
    trial_length: int = 0
    n_practices: int = 0
    n_failures: int = 0
    best_return: float = -math.inf
    best: dict[str, Any] | None = None
    learner: dict[str, Any] | None = None

    def file_lessons(self) -> np.ndarray:
        """All of them, with the new ones. Good rules spend most steps where they are right, so misses are preferred."""
        rows, misses = map(np.concatenate, zip(*self.new_lessons, strict=True))
        new, self.new_lessons = _some(rows, NEW_LESSONS, misses + 1e-9), []
        self.lessons = new if self.lessons is None else _some(np.concatenate([self.lessons, new]), MAX_LESSONS)
        return self.lessons

    def judge(self, result: float, rules: dict[str, Any], length: int) -> None:
        self.trial, self.trial_length, self.n_practices = None, length, 0
        self.n_failures = 0 if result > self.best_return else self.n_failures + 1
        if result >= self.best_return:
            self.best_return, self.best = result, rules


class BestRules(Stateless):
    """The policy holds the rules that are learning during ``learn``, and the best ones afterwards."""

    def __init__(self, course: Course) -> None:
        super().__init__()
        self.course = course

    def _on_training_start(self) -> None:
        self.model.policy.load_state_dict(self.course.learner or {}, strict=False)
        self.course.learner = None

    def _on_training_end(self) -> None:
        if self.course.best is not None and self.course.learner is None:
            self.course.learner = self.model.policy.rules()  # type: ignore[operator]
            self.model.policy.load_state_dict(self.course.best, strict=False)
