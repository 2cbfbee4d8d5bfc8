"""Tiny tasks, tiny models and ways to compare them."""

import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils._pytree import keystr, tree_leaves_with_path

from sb3_ext.cli import main
from sb3_ext.common.spaces import length

ROOT = Path(__file__).parents[1]


def vector():
    return spaces.Box(-1, 1, (3,))


OBSERVATION_SPACES = {
    "box": vector,
    "matrix": lambda: spaces.Box(-1, 1, (2, 2), np.float64),
    "dict": lambda: spaces.Dict(a=vector(), b=spaces.Box(0, 5, (1,))),
    "discrete": lambda: spaces.Discrete(4),
    "shifted_discrete": lambda: spaces.Discrete(4, start=-1),
    "multi_discrete": lambda: spaces.MultiDiscrete([2, 4]),
    "image": lambda: spaces.Box(0, 255, (36, 36, 1), np.uint8),
    "dict_with_image": lambda: spaces.Dict(a=vector(), b=spaces.Box(0, 255, (36, 36, 1), np.uint8)),
}
ACTION_SPACES = {
    "box": lambda: spaces.Box(-1, 1, (2,)),
    "asymmetric": lambda: spaces.Box(np.float32([0, -30]), np.float32([1, -10])),
    "discrete": lambda: spaces.Discrete(3),
    "shifted_discrete": lambda: spaces.Discrete(3, start=5),
    "multi_discrete": lambda: spaces.MultiDiscrete([2, 3]),
    "multi_binary": lambda: spaces.MultiBinary(2),
}


class ToyEnv(gym.Env):
    """Random observations and a reward of 1. Episodes end after ``length`` steps, and bad actions are an error."""

    def __init__(self, obs="box", action="box", length=10, terminates=False):
        self.observation_space, self.action_space = OBSERVATION_SPACES[obs](), ACTION_SPACES[action]()
        self.length, self.terminates, self.age = length, terminates, 0
        # Neither set_env nor a bare reset gives a seed, and a test must not vary from run to run.
        self.observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.age = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.age += 1
        over = self.age >= self.length
        return self.observation_space.sample(), 1.0, over and self.terminates, over and not self.terminates, {}


class Fails(gym.Wrapper):
    """Once, on its 26th step."""

    def __init__(self, env, with_nan=False):
        super().__init__(env)
        self.with_nan, self.steps = with_nan, 0

    def step(self, action):
        self.steps += 1
        obs, *rest = self.env.step(action)
        if self.steps == 26 and not Path("mended").exists():
            if not self.with_nan:
                raise ConnectionError("simulator lost")
            obs = obs * np.nan
        return obs, *rest


def constant(obs, action=(0.0,)):
    """A controller."""
    return np.tile(action, (length(obs), 1))


def snapshot(model):
    """A copy of every tensor in the model's networks and optimisers."""
    leaves = tree_leaves_with_path(model.get_parameters())
    return {keystr(path): leaf.detach().cpu().clone() for path, leaf in leaves if isinstance(leaf, th.Tensor)}


def differences(first, second):
    """The names of the tensors that are not bit-identical."""
    first, second = (part if isinstance(part, dict) else snapshot(part) for part in (first, second))
    assert first and second
    shared = first.keys() & second.keys()
    return sorted(first.keys() ^ second.keys() | {name for name in shared if not th.equal(first[name], second[name])})


def logged(folder):
    """{tag: [(step, value)]} as TensorBoard shows it."""
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0})
    events.Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


class SignalAt(BaseCallback):
    """Sends this process, or its whole group, a signal at one step."""

    def __init__(self, step, name="SIGTERM", group=False):
        super().__init__()
        self.step, self.name, self.group = step, name, group

    def _on_step(self):
        # Once only, even if the run is killed outright and comes past this step again.
        marker = Path(f"signalled_{self.step}")
        if self.num_timesteps >= self.step and not marker.exists():
            marker.touch()
            os.kill(0 if self.group else os.getpid(), getattr(signal, self.name))
        return True


def sb3_ext(*arguments):
    """The command, in this process."""
    main(["--traceback", *map(str, arguments)])


def python(*arguments, check=True, **options):
    """A new interpreter, in a process group of its own."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, start_new_session=True, timeout=300, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def zoo(monkeypatch, command, *arguments):
    """``python -m rl_zoo3.COMMAND``, in this process."""
    monkeypatch.setattr(sys, "argv", [command, *map(str, arguments)])
    monkeypatch.delitem(sys.modules, f"rl_zoo3.{command}", raising=False)
    runpy.run_module(f"rl_zoo3.{command}", run_name="__main__")
