"""Trains the agent inside the model: long rollouts for the start states and the scale of values, and rounds of updates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch as th
from torch import Tensor

from sb3_ext.hmbsac import caution, defaults, learner, starts
from sb3_ext.hmbsac.caution import Doubt
from sb3_ext.hmbsac.imagine import Noise, Simulator, Trajectory, draw_noise, imagine
from sb3_ext.hmbsac.limits import Penalty
from sb3_ext.hmbsac.losses import value_range
from sb3_ext.hmbsac.model.dynamics import Predictor
from sb3_ext.hmbsac.model.residuals import Residuals
from sb3_ext.hmbsac.policies import Agent, MBSACPolicy
from sb3_ext.hmbsac.replay import Replay
from sb3_ext.hmbsac.terms import MOST_NOVELTY, Optimism, Term
from sb3_ext.offpolicy.update import Learner, Structure

VALUE_TRACKING_RATE = 0.2
# The optimistic mode's values spread by at least the pay for so many novel steps. Few rollouts may meet any, and those few
# would otherwise have targets so large that they upset the networks, which the neutral mode shares.
NOVEL_STEPS = 5


class Rollouts(NamedTuple):
    """All that the agent's own rollouts depend on.

    :param models: Each step is taken by one of these.
    :param residuals: The noise, if there is any.
    :param members: Those whose disagreement about the return costs ``caution`` times itself.
    """

    simulator: Simulator
    agent: Agent
    models: list[Predictor]
    residuals: Residuals | None
    term: Term | None
    penalty: Penalty | None
    members: list[Predictor]
    caution: float

    def _roll_out(self, states: Tensor, length: int, horizon: int, with_jumps: bool) -> tuple[Trajectory, Noise]:
        noise = draw_noise(self.agent, self.models, self.residuals, length, with_jumps)
        noise.obs.requires_grad_(th.is_grad_enabled())
        trajectory = imagine(self.simulator, self.agent, states, noise, self.term, self.penalty, [1.0] * (horizon - 1))
        return trajectory if horizon > 0 else trajectory.detach(), noise

    def __call__(self, states: Tensor, length: int, horizon: int = 0, with_jumps: bool = False) -> Trajectory:
        """With gradients through the first ``horizon`` steps."""
        return self._roll_out(states, length, horizon, with_jumps)[0]

    def for_update(self, states: list[Tensor], length: int, horizon: int) -> tuple[Trajectory, Doubt | None]:
        """A batch, from each mode's own ``states``. Only the neutral mode is cautious."""
        flags, n_optimistic = self.agent.flags, self.term.n_rows if isinstance(self.term, Optimism) else 0
        first = th.cat([starts.draw(states[-1], n_optimistic), starts.draw(states[0], len(flags) - n_optimistic)])
        trajectory, noise = self._roll_out(first, length, horizon, False)
        if self.caution == 0 or horizon == 0 or len(self.members) < 2:
            return trajectory, None
        pair = [self.members[index] for index in th.randperm(len(self.members))[:2].tolist()]
        steps = trajectory.states[:-1, n_optimistic:], trajectory.action[:, n_optimistic:, : self.agent.actions.size]
        gaps = self.simulator.run(caution.gaps, *pair, self.simulator.plant.units, *(part.detach() for part in steps))
        budget = caution.budget(trajectory.reward[:, n_optimistic:].detach(), self.simulator.plant.units.code.low)
        return trajectory, Doubt(noise.obs, th.nn.functional.pad(self.caution * gaps, (0, 0, n_optimistic, 0)), budget)


@th.no_grad()
def track_values(policy: MBSACPolicy, trajectory: Trajectory, is_optimistic: Tensor, gamma: float, term: Term | None) -> None:
    """Move the critics' scale in each mode toward the returns of these rollouts."""
    for mode in range(policy.n_modes):
        rows = is_optimistic if mode == 1 and is_optimistic.any() else ~is_optimistic
        typical, spread = value_range(
            trajectory.reward[:, rows], trajectory.survival[:, rows], gamma, policy.reward_scaler.std[0]
        )
        if mode == 1 and isinstance(term, Optimism):
            spread = th.maximum(spread, NOVEL_STEPS * MOST_NOVELTY * term.pay)
        rate = VALUE_TRACKING_RATE if policy.value_scale[mode] > 0 else 1.0
        policy.value_shift[mode].lerp_(typical, rate)
        # A geometric mean, since the spread may have to fall by orders of magnitude.
        policy.value_scale[mode] = policy.value_scale[mode] ** (1 - rate) * spread**rate


class Survey(NamedTuple):
    """What a round of long rollouts found.

    :param states: Those that each mode reached, from which its updates start. The optimistic mode's are often extreme, and
        their large gradients would cost the neutral one its precision.
    :param margins: (n, limits) of the steps in their second halves, or None.
    """

    states: list[Tensor]
    margins: Tensor | None
    figures: dict[str, float]


def survey(rollouts: Rollouts, policy: MBSACPolicy, real_states: Tensor, length: int, focus: starts.Focus) -> Survey:
    flags, term = rollouts.agent.flags, rollouts.term
    # Setpoints jump only here, to give the updates transients to start from. Within one, a jump would only blur the values.
    trajectory, is_taken = starts.survey(lambda states: rollouts(states, length, with_jumps=True), real_states, len(flags))
    is_optimistic = (flags.sum(1) > 0).repeat(is_taken.shape[1] // len(flags))
    track_values(policy, trajectory, is_optimistic, focus.gamma, term)
    figures = {"rollout_length": length, "mean_length": float(is_taken.sum(0).float().mean())}
    if term is not None:
        rows = is_taken & is_optimistic if isinstance(term, Optimism) else is_taken
        figures |= {
            "novelty": float(trajectory.novelty[rows].clamp(max=MOST_NOVELTY).mean()),
            "epistemic_std": float(trajectory.deviation[rows].mean()),
        }
        if isinstance(term, Optimism):
            figures["abs_eta"] = float(trajectory.action[rows][:, policy.action_dim :].abs().mean())
    margins = None
    if rollouts.penalty is not None:
        is_late = is_taken & (th.arange(length, device=flags.device)[:, None] >= length // 2)
        with th.no_grad():
            margins = rollouts.penalty.limits.margins(*trajectory.steps(policy.action_dim))
        margins = margins[(is_late if is_late.any() else is_taken).flatten()]
    of_modes = [is_taken & rows for rows in (~is_optimistic, is_optimistic) if rows.any()]
    states = [starts.resample(trajectory.states[:-1][steps], trajectory.reward[steps], focus) for steps in of_modes]
    return Survey(states, margins, figures)


def train_agent(
    run: Callable[..., Any],
    structure: Structure,
    weights: Learner,
    setting: learner.Setting,
    policy: MBSACPolicy,
    agent: Agent,
    imagined: Callable[[], tuple[Trajectory, Doubt | None]] | None,
    replay: Replay,
    with_actor: list[bool],
    n_updates: int,
) -> list[float]:
    """One update for each flag in ``with_actor``. It returns the sums of their losses.

    :param imagined: Gives a fresh rollout of ``agent``. With None, real steps take its place.
    :param n_updates: Those made so far.
    """
    average: list[Tensor] = list(policy.average_actor.parameters())
    losses, is_mixed = [], imagined is not None and bool(setting.real_ratio > 0)
    # Always whole batches, weighted by their share, so that a schedule for that share compiles nothing anew.
    real = (Trajectory.of(steps, policy.output_dim) for steps in replay.batches(len(with_actor), len(agent.flags)))
    for count, flag in enumerate(with_actor, n_updates):
        trajectory, doubt = imagined() if imagined else (next(real), None)
        batches = trajectory, next(real) if is_mixed else None
        losses.append(learner.update(run, structure, weights, setting, agent, *batches, flag, doubt))
        th._foreach_lerp_(average, weights.actor.weights, defaults.averaging_rate(count))
    return th.stack(losses).sum(0).tolist()
