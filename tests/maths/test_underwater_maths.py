import math

import numpy as np
import pytest

from sb3_ext.envs import underwater_maths as maths

PLACE = np.array([0.0, 0, 2])


def test_rays():
    # Ahead, a tall pillar; behind, a low one; to the left, nothing.
    pillars = np.array([[3, 0, 1, 6], [-2, 0, 1, 1]])
    distances = maths.cast_rays(PLACE, np.array([0, math.pi, math.pi / 2]), np.array([0.5, 0, -0.5, -4]), pillars).clip(max=99)
    np.testing.assert_allclose(distances, [[2, 4, 4], [2, 99, 99], [2, 2, 4], [0.5, 0.5, 0.5]])


def test_rays_agree_with_marching():
    generator = np.random.default_rng(0)
    pillars = generator.uniform([1, -3, 0.2, 0.5], [5, 3, 0.8, 5], (8, 4))
    yaws, slopes, along = generator.uniform(-1, 1, 15), generator.uniform(-0.6, 0.6, 9), np.arange(0, 6, 0.002)
    for slope, row in zip(slopes, maths.cast_rays(PLACE, yaws, slopes, pillars), strict=True):
        for yaw, distance in zip(yaws, row, strict=True):
            x, y, z = (PLACE + along[:, None] * [math.cos(yaw), math.sin(yaw), slope]).T[..., None]
            inside = (np.hypot(x - pillars[:, 0], y - pillars[:, 1]) < pillars[:, 2]) & (z < pillars[:, 3])
            blocked = (inside | (z < 0) | (z > maths.SURFACE)).any(1)
            assert min(distance, 6) == pytest.approx(along[blocked].min(initial=6), abs=0.003)


def test_murk_makes_things_look_farther():
    assert maths.seen_depth(np.array([0, 3, 6, np.inf]), 3).tolist() == pytest.approx([0, 0.975, 1, 1])
    assert maths.seen_depth(np.array(3), 1e9) == pytest.approx(0.5)


def test_a_low_pillar_can_be_passed_over():
    assert maths.clearance(PLACE, np.array([[1, 0, 0.5, 1.87], [0, 3, 1, 1.89]])) == 2


@pytest.mark.parametrize(
    ("goal", "climb", "height", "clear", "reward", "ending"),
    [
        ([5, 1, math.pi / 3 - 1], 0.2, 2, 3, 0.1 + 0.2, None),
        ([5, 1, 1 - math.pi / 3], -0.2, 2, 3, 0.1 - 0.2, None),
        ([5, -0.1, math.pi / 3], 0.2, 2, 3, 0, None),
        ([5, 0, math.pi / 3 - 1], 0, 2, 0.75, 0.05 - 0.5, None),
        ([5, 0, 0], 0, 2, 0.49, -10, "crash"),
        ([5, 0, 0], 0, 0.11, 3, -10, "crash"),
        ([5, 0, 0], 0, 3.77, 3, -10, "crash"),
        ([0.59, -0.5, -0.25], 0, 2, 3, 5.75, "arrival"),
    ],
)
def test_outcome(goal, climb, height, clear, reward, ending):
    assert maths.outcome(np.array(goal), climb, height, clear) == (pytest.approx(reward), ending)
