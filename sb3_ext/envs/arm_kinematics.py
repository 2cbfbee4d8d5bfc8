"""The geometry of ArmReach's arms, on batches, and controllers built on it."""

from typing import Any

import numpy as np

__all__ = ["around_goal", "reach", "toward_goal"]

# An observation is the tip's position, then these three for each joint, so that padding with zeros adds absent joints.
ANGLE, SPEED, LENGTH = range(3)


def joint_axes(n_joints: int) -> np.ndarray:
    """(joints, 3), each in its own link's frame. The base turns, two joints bend, and the rest alternate across them."""
    return np.eye(3)[[2, 1, 1, 0, 1, 0][:n_joints]]


def home_pose(n_joints: int) -> np.ndarray:
    return np.array([0, 0.4, 1.2, 0, 0.3, 0][:n_joints])


def forward_kinematics(angles: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From (batch, joints) arrays: the (batch, joints + 1, 3) joints and tip, and the tip's (batch, 3, joints) Jacobian.

    A link points along its own z axis.
    """
    batch, n_joints = angles.shape
    local_axes = joint_axes(n_joints)
    # Rodrigues' formula, with the matrix of the cross product with each axis.
    cross = np.cross(np.eye(3), local_axes[:, None])
    turns = np.eye(3) + np.sin(angles)[..., None, None] * cross + (1 - np.cos(angles))[..., None, None] * (cross @ cross)
    frame, points, axes = np.eye(3), np.zeros((batch, n_joints + 1, 3)), np.zeros((batch, n_joints, 3))
    for joint in range(n_joints):
        frame = frame @ turns[:, joint]
        axes[:, joint] = frame @ local_axes[joint]
        points[:, joint + 1] = points[:, joint] + frame[..., 2] * lengths[:, joint, None]
    return points, np.cross(axes, points[:, -1:] - points[:, :-1]).transpose(0, 2, 1)


def reach(obs: dict[str, Any], encoder_error: float = 0.0, gain: float = 4.0) -> np.ndarray:
    """Joint speeds toward the goal by damped least squares, for a batch of ArmReach's observations.

    :param encoder_error: Radians by which it misreads every joint. It then stops beside the goal.
    :param obs: A batch of observations.
    :param gain: The speed for each unit of error.
    """
    joints = obs["observation"][:, 3:].reshape(len(obs["observation"]), -1, 3)
    points, jacobian = forward_kinematics(joints[..., ANGLE] + encoder_error, joints[..., LENGTH])
    transposed, error = jacobian.transpose(0, 2, 1), obs["desired_goal"] - points[:, -1]
    speeds = gain * (transposed @ np.linalg.solve(jacobian @ transposed + 0.01 * np.eye(3), error[..., None]))[..., 0]
    return speeds / np.abs(speeds).max(1, keepdims=True).clip(min=1)


def toward_goal(obs: dict[str, Any]) -> np.ndarray:
    """An expert in the tip's own space: straight to the goal.

    :param obs: A batch of observations.
    """
    return (10 * (obs["desired_goal"] - obs["achieved_goal"])).clip(-1, 1)


def around_goal(obs: dict[str, Any], radius: float = 0.1) -> np.ndarray:
    """An expert in the tip's own space: around the goal, in a level circle.

    :param obs: A batch of observations.
    :param radius: Of the circle, in metres.
    """
    outward = obs["achieved_goal"] - obs["desired_goal"]
    heading = np.arctan2(outward[:, 1], outward[:, 0]) + 0.5
    ahead = radius * np.stack([np.cos(heading), np.sin(heading), np.zeros_like(heading)], 1)
    return (15 * (ahead - outward)).clip(-1, 1)
