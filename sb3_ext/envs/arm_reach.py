"""A MuJoCo arm of 4 to 6 joints that must bring its tip to a goal."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium import spaces

from sb3_ext.envs.arm_kinematics import forward_kinematics, home_pose, joint_axes
from sb3_ext.envs.drawing import draw

TOTAL_LENGTH = 0.8
TOLERANCE = 0.05
MAX_SPEED = 1.2
N_SUBSTEPS = 5
# In radians from the home pose: the joints' limits, and the poses whose tips are goals and starts.
JOINT_RANGE, GOAL_RANGE, START_RANGE = 1.5, 0.5, 0.05
FIXED_GOAL_POSE = np.array([1.0, 0.4, -0.5, -0.3, 0, 0])


def _model(lengths: np.ndarray) -> Any:
    bodies, actuators = "", ""
    for index, (axis, home) in enumerate(zip(joint_axes(len(lengths)), home_pose(len(lengths)), strict=True)):
        bodies += f"""<body pos="0 0 {lengths[index - 1] if index else 0}" gravcomp="1">
            <joint name="j{index}" axis="{axis[0]} {axis[1]} {axis[2]}" range="{home - JOINT_RANGE} {home + JOINT_RANGE}"/>
            <geom fromto="0 0 0 0 0 {lengths[index]}"/>"""
        actuators += f'<velocity joint="j{index}" kv="10"/>'
    return mujoco.MjModel.from_xml_string(f"""<mujoco>
        <compiler angle="radian"/>
        <option timestep="0.02" integrator="implicitfast"/>
        <default><joint armature="0.05"/><geom type="capsule" size="0.02" contype="0" conaffinity="0"/></default>
        <worldbody>{bodies}<site pos="0 0 {lengths[-1]}"/>{"</body>" * len(lengths)}</worldbody>
        <actuator>{actuators}</actuator>
    </mujoco>""")


class ArmReachEnv(gym.Env):
    """An action is each joint's speed for 0.1 s. The reward is 0 within 5 cm of the goal, and otherwise -1.

    :param n_joints: 4, 5 or 6. By default, as many as ``link_lengths``, or 4.
    :param link_lengths: In metres. By default they are equal, and add up to 0.8.
    :param fixed_goal: Always the same, distant goal, in place of a new one each episode.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(
        self,
        n_joints: int | None = None,
        link_lengths: Sequence[float] | None = None,
        fixed_goal: bool = False,
        render_mode: str | None = None,
    ) -> None:
        if n_joints is None:
            n_joints = 4 if link_lengths is None else len(link_lengths)
        if n_joints not in (4, 5, 6):
            raise ValueError(f"An arm has 4, 5 or 6 joints, got {n_joints!r}.")
        self.lengths = np.array([TOTAL_LENGTH / n_joints] * n_joints if link_lengths is None else link_lengths, float)
        if self.lengths.shape != (n_joints,) or not ((self.lengths >= 0.01) & (self.lengths <= 1)).all():
            raise ValueError(f"link_lengths must be {n_joints} lengths from 0.01 to 1 m, got {link_lengths!r}.")
        self.fixed_goal, self.render_mode = fixed_goal, render_mode
        self.model = _model(self.lengths)
        self.data = mujoco.MjData(self.model)
        self.goal = np.zeros(3, np.float32)
        sizes = {"observation": 3 + 3 * n_joints, "achieved_goal": 3, "desired_goal": 3}
        self.observation_space = spaces.Dict({key: spaces.Box(-np.inf, np.inf, (size,)) for key, size in sizes.items()})
        self.action_space = spaces.Box(-1, 1, (n_joints,))

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        """Of one pair of goals, or of a batch."""
        return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) <= TOLERANCE).astype(np.float32) - 1

    def _points(self, angles: np.ndarray) -> np.ndarray:
        return forward_kinematics(angles[None], self.lengths[None])[0][0]

    def _observe(self) -> dict[str, np.ndarray]:
        mujoco.mj_kinematics(self.model, self.data)
        tip, joints = self.data.site_xpos[0].astype(np.float32), np.stack([self.data.qpos, self.data.qvel, self.lengths], 1)
        observation = np.concatenate([tip, joints.ravel()], dtype=np.float32)
        return {"observation": observation, "achieved_goal": tip, "desired_goal": self.goal.copy()}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        home = home_pose(len(self.lengths))
        start, pose = self.np_random.uniform(-1, 1, (2, len(home)))
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[:] = home + START_RANGE * start
        pose = FIXED_GOAL_POSE[: len(home)] if self.fixed_goal else GOAL_RANGE * pose
        self.goal = self._points(home + pose)[-1].astype(np.float32)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.data.ctrl[:] = MAX_SPEED * np.clip(action, -1, 1)
        mujoco.mj_step(self.model, self.data, N_SUBSTEPS)
        obs = self._observe()
        reward = float(self.compute_reward(obs["achieved_goal"], self.goal, {}))
        return obs, reward, False, False, {"is_success": reward == 0}

    def render(self) -> Any:
        """An oblique view, which needs no OpenGL."""
        points = np.vstack([self.goal, self._points(self.data.qpos)]) / self.lengths.sum()
        goal, *joints = points @ np.array([1.5, 0.5 + 0.4j, 1.5j]) - (0.6 + 0.6j)
        strokes = [(goal, goal, 0.09, (77, 179, 77)), *((a, b, 0.04, (90, 90, 90)) for a, b in pairwise(joints))]
        return draw(strokes + [(at, at, 0.05, (204, 77, 77)) for at in joints]) if self.render_mode == "rgb_array" else None
