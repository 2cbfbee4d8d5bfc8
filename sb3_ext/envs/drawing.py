"""Just enough drawing to render the small tasks without a graphics library."""

import numpy as np

SIZE = 200
CELL_SIZE = 16


def draw(strokes: list[tuple[complex, complex, float, tuple[int, int, int]]]) -> np.ndarray:
    """An RGB picture of the square [-1.25, 1.25]², from (start, end, radius, colour) strokes with round ends."""
    axis = np.linspace(-1.25, 1.25, SIZE)
    pixels = axis[None, :] - 1j * axis[:, None]
    picture = np.full((SIZE, SIZE, 3), 255, dtype=np.uint8)
    for start, end, radius, colour in strokes:
        along = 0 if start == end else ((pixels - start) / (end - start)).real.clip(0, 1)
        picture[np.abs(pixels - start - along * (end - start)) <= radius] = colour
    return picture


def draw_grid(walls: np.ndarray, goal: tuple[int, int], agent: tuple[int, int]) -> np.ndarray:
    """An RGB picture of a maze, with a green goal and a red agent."""
    cells = np.where(walls[..., None], 70, np.full(3, 255)).astype(np.uint8)
    cells[goal], cells[agent] = (77, 179, 77), (204, 77, 77)
    return cells.repeat(CELL_SIZE, 0).repeat(CELL_SIZE, 1)


def draw_gauges(*gauges: tuple[float, list[float]]) -> np.ndarray:
    """An RGB picture of upright bars side by side, each from a level and its marks, all between -1 and 1."""
    strokes: list[tuple[complex, complex, float, tuple[int, int, int]]] = []
    for place, (level, marks) in zip(np.linspace(-1.25, 1.25, len(gauges) + 2)[1:-1], gauges, strict=True):
        foot, top = place - 0.9j, place + 0.9j * np.clip(level, -1, 1)
        strokes += [(foot, place + 0.9j, 0.12, (220, 220, 220)), (foot, top, 0.1, (77, 130, 204))]
        strokes += [(place + 0.9j * mark - 0.3, place + 0.9j * mark + 0.3, 0.015, (204, 77, 77)) for mark in marks]
    return draw(strokes)
