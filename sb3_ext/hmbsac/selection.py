"""Decides who acts in the real task, and which actor ``predict`` uses. Updates can make a good policy worse."""

import math
from typing import Literal, NamedTuple

import numpy as np

from sb3_ext.hmbsac.part import Part
from sb3_ext.hmbsac.policies import MBSACPolicy

# An episode is scored in pieces of this many steps. A turn takes at least this share of the steps so far, up to as many.
LONGEST, TURN_SHARE = 1000, 0.05
# A verdict lapses once the steps have grown by this factor since its actor was frozen. That takes three turns at least.
LAPSE = 1.5
# The holder of a record is tried again after this many losses in a row.
MAX_LOSSES = 3
N_BLOCKS, N_ERRORS, LEAST_CHANGES = 10, 9, 5
# A newer actor is usually the better one, so it may also fall short by this share of the range of all scores.
SLACK = 0.05


def return_variance(rewards: list[float]) -> float:
    """How much an episode's return owes to chance, judged by the differences between its successive tenths."""
    if len(rewards) < 2:
        return 0.0
    means = np.array([block.mean() for block in np.array_split(np.array(rewards), min(N_BLOCKS, len(rewards)))])
    return float(np.square(np.diff(means)).mean() / 2 / len(means) * len(rewards) ** 2)


class Step(NamedTuple):
    """One of the first environment. It is ``overruled`` if the action that was applied is far from the actor's."""

    reward: float
    terminated: bool
    done: bool
    overruled: bool = False


class Selector(Part):
    """The first environment's episodes go in turns to the neutral mode and to exploration.

    A neutral turn is a trial once its verdict can come in time: a frozen average of the actor acts without noise, and
    ``predict`` takes it up unless it earns clearly less than the record (after TD7, Fujimoto et al. 2023). While no verdict
    holds, ``predict`` follows the average.
    """

    def __init__(self) -> None:
        self.n_steps = self.n_losses = self.n_adoptions = 0
        self.record: float | None = None
        # When the actor on trial was frozen, and the actor of the last verdict.
        self.frozen_at = self.judged_at = 0
        # The length and the score of the last neutral turn, the score of the exploring one since, and recent standard errors.
        self.length = 0
        self.neutral: float | None = None
        self.explored: float | None = None
        self.errors: list[float] = []
        self.extremes: list[float] = []
        # How much each recent neutral turn's score differed from the one before.
        self.changes: list[float] = []
        self._begin("neutral", is_whole=False)

    def _begin(self, turn: Literal["neutral", "trial", "explore"], is_whole: bool = True) -> None:
        self.turn, self.is_whole, self.turn_steps, self.n_overruled = turn, is_whole, 0, 0
        self.rewards: list[float] = []
        self.returns: list[float] = []
        self.variances: list[float] = []
        self.starts_episode = is_whole

    @property
    def follows_average(self) -> bool:
        return self.record is None or self.n_steps > LAPSE * self.judged_at

    def interrupt(self) -> None:
        """The turn under way gets no score."""
        self._begin("neutral", is_whole=False)

    def _tolerance(self) -> float:
        if not self.errors:
            return 0.0
        # Rewards may vary much within an episode, and yet in the same way each time.
        most = np.median(self.changes) if len(self.changes) >= LEAST_CHANGES else math.inf
        return float(2 * min(np.median(self.errors), most) + SLACK * np.ptp(self.extremes))

    def count(self, policy: MBSACPolicy, step: Step, holds_trials: bool, is_optimistic: bool) -> None:
        """:param is_optimistic: Whether the exploring turns are those of the optimistic mode."""
        reward, terminated, done, overruled = step
        self.n_steps, self.turn_steps, self.n_overruled = self.n_steps + 1, self.turn_steps + 1, self.n_overruled + overruled
        self.rewards.append(reward)
        if self.follows_average or not holds_trials:
            self.record, self.n_losses = None, 0
        if not done and len(self.rewards) < LONGEST:
            return
        # What is left of a long episode when its time runs out is scored as if it were a whole piece.
        stretch = 1.0 if self.starts_episode or terminated else LONGEST / len(self.rewards)
        self.returns.append(stretch * sum(self.rewards))
        self.variances.append(stretch**2 * return_variance(self.rewards[: len(self.rewards) - terminated]))
        self.rewards, self.starts_episode, score = [], done, float(np.mean(self.returns))
        is_lost = self.turn == "trial" and self.record is not None and score < self.record - self._tolerance()
        least = min(TURN_SHARE * self.n_steps, LONGEST)
        if is_lost or self.turn_steps >= (min(self.length, least) if self.turn == "explore" else least):
            counts = self.is_whole and 2 * self.n_overruled <= self.turn_steps and (is_optimistic or self.turn != "explore")
            self._end_turn(policy, score if counts else None, holds_trials)
            self.starts_episode = done

    def _end_turn(self, policy: MBSACPolicy, score: float | None, holds_trials: bool) -> None:
        if self.turn == "explore":
            self.explored, expected = score, max(self.length, self.turn_steps)
            is_trial = holds_trials and self.n_steps + 3 * expected <= LAPSE * self.n_steps
            self._note(score)
            self._begin("trial" if is_trial else "neutral")
            if is_trial:
                self._open_trial(policy)
            return
        if score is not None and self.turn == "trial":
            self._judge(policy, score)
        self._note(score)
        if score is not None and self.neutral is not None:
            if holds_trials and self.explored is not None:
                best = max(score, self.neutral, -math.inf if self.record is None else self.record)
                self._compare_modes(policy, self.explored, best)
            self.changes = [*self.changes, abs(score - self.neutral)][-N_ERRORS:]
        self.neutral, self.length = score, self.turn_steps
        self._begin("explore")

    def _note(self, score: float | None) -> None:
        if score is not None:
            self.errors = [*self.errors, math.sqrt(np.mean(self.variances) / len(self.variances))][-N_ERRORS:]
            self.extremes = [min([score, *self.extremes]), max([score, *self.extremes])]

    def _open_trial(self, policy: MBSACPolicy) -> None:
        """A record may have been luck, or the task may have become harder. So after some losses its holder is tried again."""
        if self.n_losses >= MAX_LOSSES:
            policy.tried.become(policy.chosen.network, policy.chosen.scale)
        else:
            policy.tried.become(policy.average_actor, policy.scale())
        self.frozen_at = self.n_steps

    def _judge(self, policy: MBSACPolicy, score: float) -> None:
        self.judged_at = self.frozen_at
        if self.record is not None and self.n_losses < MAX_LOSSES and score < self.record - self._tolerance():
            self.n_losses += 1
            return
        self.record = score if self.record is None or self.n_losses >= MAX_LOSSES else max(score, self.record)
        self.n_losses = 0
        policy.chosen.become(policy.tried.network, policy.tried.scale)

    def _compare_modes(self, policy: MBSACPolicy, explored: float, neutral: float) -> None:
        """Gradients only improve a policy locally, so the neutral mode would not find its own way to what the other found."""
        if explored > neutral + self._tolerance():
            policy.adopt_optimistic_mode()
            self.n_adoptions += 1
