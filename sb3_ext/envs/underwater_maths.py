"""UnderwaterNav's sensors and reward. A place is (x, y, height above the seabed), in metres."""

import math

import numpy as np

SURFACE = 4.0
CRASH_DISTANCE, CRASH_HEIGHT, CRASH_DEPTH = 0.5, 0.12, 0.24
ARRIVAL_DISTANCE = 0.6
CRASH_REWARD = -10.0
CAMERA_RANGE = 6.0
# A ray that meets nothing ends this far away.
FAR = 50.0
# How fast water dims red, green and blue, relative to green.
ABSORPTION = np.array([2.5, 1.0, 1.1])


def cast_rays(place: np.ndarray, yaws: np.ndarray, slopes: np.ndarray, pillars: np.ndarray) -> np.ndarray:
    """(slopes, yaws): how far ahead, measured level, each ray meets a pillar, the seabed or the surface.

    :param slopes: Metres risen per level metre.
    :param pillars: (n, 4): x, y, radius and height. They stand on the seabed.
    """
    offsets, (radii, heights) = pillars[:, :2] - place[:2], pillars[:, 2:].T
    along = np.stack([np.cos(yaws), np.sin(yaws)], 1) @ offsets.T
    squared_half_chord = radii**2 - (offsets**2).sum(1) + along**2
    half_chord = np.sqrt(squared_half_chord.clip(0))
    enters, leaves = (along - half_chord).clip(0), np.where(squared_half_chord > 0, along + half_chord, -1)

    slope = np.where(slopes == 0, 1e-9, slopes)[:, None, None]
    # A ray that enters above a pillar may still come down on its top.
    onto_top = np.where(slope < 0, (heights - place[2]) / slope, np.inf)
    hits = np.where(place[2] + slope * enters <= heights, enters, onto_top)
    to_pillars = np.where(hits <= leaves, hits, np.inf).min(2, initial=np.inf)
    return np.minimum(to_pillars, ((SURFACE * (slope > 0) - place[2]) / slope)[:, 0])


def seen_depth(distances: np.ndarray, visibility: float) -> np.ndarray:
    """From 0, touching, to 1, open water. Murk makes things look farther: 5% of the contrast is left at ``visibility``."""
    distances = distances.clip(0, CAMERA_RANGE)
    return 1 - (1 - distances / CAMERA_RANGE) * 0.05 ** (distances / visibility)


def through_water(colours: np.ndarray, water: np.ndarray, distances: np.ndarray, visibility: float) -> np.ndarray:
    """(..., 3) colours seen from (...) distances. Each fades as exp(−k·d) into the water's, green to 5% at ``visibility``."""
    return water + (colours - water) * np.exp(math.log(0.05) * ABSORPTION * distances[..., None] / visibility)


def clearance(place: np.ndarray, pillars: np.ndarray) -> float:
    """The level distance to the nearest pillar that is too tall to pass over."""
    tall = pillars[place[2] < pillars[:, 3] + CRASH_HEIGHT]
    return float((np.hypot(*(tall[:, :2] - place[:2]).T) - tall[:, 2]).min(initial=np.inf))


def outcome(goal: np.ndarray, climb: float, height: float, clear: float) -> tuple[float, str | None]:
    """A step's reward, and "crash" or "arrival" if it ends the episode (arXiv 2212.04373).

    :param goal: After the step: the goal's level distance, its height above the vehicle, and its bearing.
    :param climb: The metres that the step rose.
    :param clear: The ``clearance``.
    """
    distance, offset, bearing = map(float, goal)
    if clear < CRASH_DISTANCE or not CRASH_HEIGHT <= height <= SURFACE - CRASH_DEPTH:
        return CRASH_REWARD, "crash"
    if distance < ARRIVAL_DISTANCE:
        return 10 - 8 * abs(offset) - abs(bearing), "arrival"
    heading = (math.pi / 3 - abs(bearing)) / 10
    if clear < 1:
        heading = heading * (2 * clear - 1) - 2 * (1 - clear)
    # ±|climb|, except that an overshoot counts against itself. Otherwise bobbing about the goal's depth would pay.
    return heading + abs(offset + climb) - abs(offset), None
