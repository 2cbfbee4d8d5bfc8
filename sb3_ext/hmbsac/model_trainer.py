"""Keeps the scales and the world model true to the real steps."""

import torch as th

from sb3_ext.hmbsac import defaults, diagnostics, drift, starts
from sb3_ext.hmbsac.fitting import FitSettings, fit_world, ordinary_rewards
from sb3_ext.hmbsac.history import Window
from sb3_ext.hmbsac.identification import MAX_ROWS, choose_window, find_roles, is_unexplained
from sb3_ext.hmbsac.model.reward_code import trimmed
from sb3_ext.hmbsac.part import Part
from sb3_ext.hmbsac.replay import Replay, Sequences
from sb3_ext.hmbsac.task import Task
from sb3_ext.offpolicy.transitions import Transitions

# The history is chosen again whenever the data has grown by this factor.
HISTORY_GROWTH = 1.5


class ModelTrainer(Part):
    """A fit goes through ``read``, ``choose_history``, ``prepare`` and ``fit``, in that order."""

    def __init__(self) -> None:
        # Whether a setting has changed that the model must learn, and the steps in use at the last choice of a history.
        self.is_outdated = False
        self.n_at_history = 0
        # The subjects that the user has been warned of.
        self.complaints: list[str] = []

    def state_dict(self) -> dict:
        """Whoever loads a model is warned again."""
        return super().state_dict() | {"complaints": []}

    def read(self, task: Task, replay: Replay, regimes: drift.Regimes, size: int) -> tuple[Sequences, bool, dict[str, float]]:
        """The steps that hold today, whether the task has just changed, and figures to log."""
        world, (data, readings) = task.world, replay.read()
        diagnostics.report_readings(readings, task.policy.layout)
        new = data.take(data.rows >= replay.first_new_row).newest(drift.ENOUGH_DATA)
        if world.n_fits == 0 or len(new.rows) == 0:
            return data, False, {}
        figures = {"new_data_error": float(world.assess(new.steps)[1].square().mean())}
        threshold = defaults.evidence_for_drift(size, int(world.n_fitted_on))
        change = regimes.watch(world, task.policy, replay.ledger, new, threshold, task.reward_fn is None)
        if change is None:
            return data, False, figures
        diagnostics.report_change(change, task.policy.layout)
        return replay.read()[0], True, figures

    def choose_history(
        self, task: Task, replay: Replay, regimes: drift.Regimes, data: Sequences, holdout_ratio: float
    ) -> Window:
        """A longer one takes a new model, so it waits while the present one knows more than the data in use does."""
        window, n_steps = task.policy.window, len(replay)
        if (
            regimes.kept
            or drift.missing_share(n_steps, replay, task.world) > 0
            or n_steps < HISTORY_GROWTH * self.n_at_history
        ):
            return window
        self.n_at_history = n_steps
        is_judged = ~find_roles(data, window, task.is_declared()).is_exogenous
        # On other steps the model may be wrong merely because they are unlike any that it has learned from.
        learned = data.take((data.rows < replay.first_new_row) & ~data.is_held_out(holdout_ratio))
        if task.world.n_fits > 0 and 2 * len(learned.rows) > len(data.rows) * (1 - holdout_ratio):
            steps = learned.newest(MAX_ROWS).steps
            is_judged &= is_unexplained(task.world.assess(steps)[1], task.world.dataset(steps).targets)[:-1]
        return choose_window(data, window, is_judged)

    def prepare(
        self, task: Task, replay: Replay, regimes: drift.Regimes, data: Sequences, is_trained: bool
    ) -> tuple[Sequences, Transitions | None]:
        """Renew the policy's scales. Returns the data with today's rewards, and stand-ins for any that is missing."""
        world, policy, ledger = task.world, task.policy, replay.ledger
        missing, rehearsed = drift.missing_share(len(replay), replay, world), None
        unpriced = 0.0 if data.is_priced.all() else drift.missing_share(int(data.is_priced.sum()), replay, world)
        regimes.is_settled |= missing == unpriced == 0
        if not data.is_priced.all():
            data = drift.repriced(world, data, unpriced)
        if missing > 0:
            changed = None if regimes.is_settled else data.steps
            rehearsed = replay.priced(drift.rehearsal(world, policy, task.normalize, missing, changed))
            world.is_exogenous |= task.is_declared()
        else:
            # Networks that were trained without scales must not notice their first.
            share = (
                1.0 if is_trained and policy.obs_scaler.count == 0 else defaults.absorbed_share(ledger.n_seen - ledger.n_new)
            )
            policy.rescale(policy.normalized(data.steps.obs, task.normalize), share)
            world.is_exogenous, world.is_cause, world.is_held = find_roles(data, policy.window, task.is_declared())
        everything = data.steps if rehearsed is None else data.steps.join(rehearsed)
        policy.reward_scaler.fit(trimmed(ordinary_rewards(everything))[:, None])
        return data, rehearsed

    def fit(
        self,
        task: Task,
        replay: Replay,
        data: Sequences,
        rehearsed: Transitions | None,
        optimizers: tuple[th.optim.Optimizer, th.optim.Optimizer],
        settings: FitSettings,
        focus: starts.Focus,
    ) -> dict[str, float]:
        """Returns figures to log."""
        world, limits, keeper, n_new = task.world, task.limits, task.keeper, replay.ledger.n_new
        if limits is not None and (self.is_outdated or not keeper.deviations):
            limits.refuse_if_broken(data.steps)
        figures, holdout = fit_world(world, optimizers, data, rehearsed, n_new, settings)
        world.visited = starts.draw_visited(data, world.visited, drift.missing_share(len(replay), replay, world), focus)
        if rehearsed is None:
            world.n_fitted_on.fill_(len(replay))
        if limits is not None and (rehearsed is None or not keeper.deviations):
            keeper.measure(limits, world, holdout)
        # Older steps may have been paid by a reward that the user has since replaced.
        paid = replay.newest(min(n_new, drift.ENOUGH_DATA) // replay.buffer.n_envs)
        self.complaints += diagnostics.complain(
            self.complaints,
            model=diagnostics.model_complaint(figures["error_vs_no_change"], len(holdout.obs)),
            reward_fn=diagnostics.reward_complaint(task.reward_fn, paid),
            termination_fn=diagnostics.termination_complaint(task.termination_fn, data.steps),
            reward=diagnostics.reward_spike_complaint(data.steps),
        )
        return figures
