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
