"""The steps that the networks learn from, in tensors whose shapes and addresses never change."""

from typing import NamedTuple

import torch as th
from torch import Tensor

from sb3_ext.offpolicy.transitions import Transitions
from sb3_ext.world.history import Window

N_PICKS = 1024


class Steps(NamedTuple):
    """Only the first ``count`` rows are in use.

    :param table: A state, an action, the next observation, the reward, the termination, and whether the row teaches the
        dynamics and the reward.
    :param ahead: How many rows from each one on are steps that really followed each other. It is 0 for a made-up step.
    :param recent: Rows of the newest steps, and ``endings`` rows of those that terminated, repeated as far as needed.
    """

    table: Tensor
    ahead: Tensor
    recent: Tensor
    endings: Tensor
    count: Tensor  # type: ignore[assignment]

    @classmethod
    def empty(cls, window: Window, capacity: int, device: th.device) -> "Steps":
        table = th.empty(capacity, window.size + window.action_size + window.obs_size + 4, device=device)
        return Steps(table, *(th.zeros(shape, dtype=th.long, device=device) for shape in (capacity, N_PICKS, N_PICKS, ())))

    def fill(self, window: Window, steps: Transitions, teaches: Tensor, ahead: Tensor, recent: Tensor) -> None:
        """:param teaches: (n, 2) whether each step teaches the dynamics, and whether it teaches the reward."""
        n, endings = len(steps.obs), steps.terminated.nonzero().flatten()
        columns = (
            steps.obs,
            steps.action,
            steps.next_obs[:, : window.obs_size],
            steps.reward[:, None],
            steps.terminated[:, None],
        )
        th.cat([*columns, teaches.float()], dim=1, out=self.table[:n])
        self.ahead[:n] = ahead
        self.count.fill_(n)
        for picks, rows in ((self.recent, recent), (self.endings, endings if len(endings) > 0 else recent)):
            picks.copy_(rows[th.arange(N_PICKS) * len(rows) // N_PICKS])

    def draw(self, uniform: Tensor, picks: Tensor | None = None) -> Tensor:
        """Rows from numbers in [0, 1): among all, or among some picks."""
        return (
            th.minimum((uniform * self.count).long(), self.count - 1) if picks is None else picks[(uniform * N_PICKS).long()]
        )

    def take(self, window: Window, rows: Tensor | slice) -> tuple[Transitions, Tensor]:
        """The steps, with states on both sides, and what they teach."""
        widths = [window.size, window.action_size, window.obs_size, 1, 1, 2]
        state, action, next_obs, reward, terminated, teaches = self.table[rows].split(widths, dim=-1)
        return Transitions(state, action, reward[:, 0], window.shift(state, action, next_obs), terminated[:, 0]), teaches

    def next_observations(self, window: Window, rows: Tensor) -> Tensor:
        first = window.size + window.action_size
        return self.table[:, first : first + window.obs_size][rows]
