"""The books of trials in the real task, which decide whether a newer actor replaces the one that ``predict`` uses."""

from dataclasses import dataclass

# An actor must hold its own for this many steps. A longer episode is scored on that many of its steps.
TRIAL_STEPS = 1000
# Trials take one real step in this many, at most.
CYCLE = 3
# A record lapses when this many trials in a row have failed to match it.
MAX_LOSSES = 3


@dataclass
class RealTrials:
    """A trial is a run of whole episodes. It is lost as soon as their mean return is below the record.

    :param record: The mean return of the last trial that was won.
    :param n_losses: The trials that were lost since.
    :param rest: The real steps until the next trial is due.
    :param is_open: Whether a trial is under way. The other fields count its rewards, steps and ended episodes, and the
        steps of its current episode.
    """

    record: float | None = None
    n_losses: int = 0
    rest: int = 0
    is_open: bool = False
    total: float = 0.0
    n_steps: int = 0
    n_episodes: int = 0
    age: int = 0

    def is_due(self, episode_starts: bool) -> bool:
        """A trial waits for an episode to start, but not for ever, since a good policy may never end one."""
        return not self.is_open and self.rest <= (0 if episode_starts else -CYCLE * TRIAL_STEPS)

    def open(self) -> None:
        """A record may have been luck, or the task may have become harder. So it lapses, and its holder is tried again."""
        if self.n_losses >= MAX_LOSSES:
            self.record = None
        self.is_open, self.rest, self.total, self.n_steps, self.n_episodes, self.age = True, 0, 0.0, 0, 0, 0

    def count_step(self, reward: float, n_envs: int) -> None:
        """:param reward: That of the first environment, where the trials are held."""
        self.rest -= n_envs
        if self.is_open:
            self.rest += CYCLE
            self.total, self.n_steps, self.age = self.total + reward, self.n_steps + 1, self.age + 1

    def end_episode(self) -> bool:
        """:return: Whether the trial is now won."""
        if not self.is_open or self.age == 0:
            return False
        self.n_episodes, self.age = self.n_episodes + 1, 0
        mean = self.total / self.n_episodes
        if self.record is not None and mean < self.record:
            self.is_open, self.n_losses = False, self.n_losses + 1
        elif self.n_steps >= TRIAL_STEPS:
            self.is_open, self.record, self.n_losses = False, mean, 0
            return True
        return False
