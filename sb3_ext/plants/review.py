"""Reviews the real steps before each fit, and measures the model after it."""

from typing import NamedTuple

import torch as th

from sb3_ext.offpolicy.transitions import Transitions
from sb3_ext.plants import diagnostics, drift, goals
from sb3_ext.plants.accuracy import mean_step
from sb3_ext.plants.identification import MAX_ROWS, choose_window, explain_actions, find_roles, is_unexplained
from sb3_ext.plants.part import Part
from sb3_ext.plants.replay import Replay, Sequences
from sb3_ext.plants.task import Task
from sb3_ext.world import losses
from sb3_ext.world.history import Window
from sb3_ext.world.model import N_VISITED
from sb3_ext.world.steps import Steps

# The history and the columns' roles are judged again whenever the data has grown by this factor.
GROWTH = 1.5
# The most steps that the linear part is fitted on.
MAX_REGRESSION = 10_000
FIT_STEPS = 200
# A tenth of the steps count as recent, within these bounds.
LEAST_RECENT, MOST_RECENT = 25, 500


def warm_up(size: int) -> int:
    """Random steps before the first fit, for a task with so many observations and actions."""
    return min(max(25 * size, 100), 1000)


def steps_between_fits(size: int, n_steps: int) -> int:
    """The model takes in new steps when the data has grown by a tenth, and sooner the less that costs."""
    return min(max(n_steps // 10, 25), min(max(size**2, 50), 250))


def steps_of_fit(n_new: int, n_steps: int) -> int:
    """The gradient steps that new steps are worth: a whole fit's if they are a tenth of the data."""
    return round(FIT_STEPS * min(10 * n_new / max(n_steps, 1), 1))


class Lesson(NamedTuple):
    """The real steps of a fit, some that the dynamics do not learn from, by age, and the share of the data left out."""

    data: Sequences
    holdout: Transitions
    missing: float


class Reviewer(Part):
    """A fit goes through ``read``, ``identify``, ``prepare``, the training and ``measure``, in that order."""

    def __init__(self) -> None:
        # Whether a setting has changed that the model must learn, and the steps in use when the plant was last identified.
        self.is_outdated = False
        self.n_at_history = 0
        # The gradient steps that the model has had since the last fit, each counted by its share of the learning rate.
        self.n_trained = 0.0
        # The subjects that the user has been warned of, and the rules of a goal environment that are not to be used.
        self.complaints: list[str] = []
        self.distrusted: list[str] = []

    def state_dict(self) -> dict:
        """Whoever loads a model is warned again."""
        return super().state_dict() | {"complaints": []}

    def complain(self, **complaints: str | None) -> None:
        self.complaints += diagnostics.complain(self.complaints, **complaints)

    def distrust(self, method: str, reason: str) -> None:
        self.distrusted.append(method)
        self.complain(**{method: f"The environment's {method} {reason}, so what it stands for is learned instead."})

    def checks_goal_rules(self, task: Task, replay: Replay) -> bool:
        """Whether a goal environment's own rules agree with its newest steps."""
        n_before = len(self.distrusted)
        for rule, field in zip(task.rules, ("reward", "terminated"), strict=True):
            if rule is not None and isinstance(rule.function, goals.GoalRule):
                steps = replay.newest(drift.ENOUGH_DATA)
                steps = steps.take((steps.obs != steps.next_obs).any(1))
                if len(steps.obs) > 0 and goals.disagrees(task, rule, steps, getattr(steps, field)):
                    self.distrust(rule.name, "disagrees with its real steps")
        return len(self.distrusted) == n_before

    def read(
        self, task: Task, replay: Replay, regimes: drift.Regimes
    ) -> tuple[Sequences, drift.Change | None, dict[str, float]]:
        """The steps that hold today, any change of the task, and figures to log."""
        data, readings = replay.read()
        diagnostics.report_readings(readings, task.policy.layout)
        new = data.take(data.rows >= replay.first_of_last(replay.ledger.n_new)).newest(drift.ENOUGH_DATA)
        if task.world.n_fits == 0 or len(new.rows) == 0:
            return data, None, {}
        errors = task.world.assess(new.steps)[1].square()
        figures = {"new_data_error": float(errors[:, :-1].mean()), "reward_error": float(errors[:, -1].mean())}
        if (change := regimes.watch(task, replay, data)) is not None:
            diagnostics.report_change(change, task.policy.layout)
            data = replay.read()[0]
        return data, change, figures

    def identify(
        self, task: Task, replay: Replay, data: Sequences, holdout_ratio: float, chooses: bool, plans: bool
    ) -> Window:
        """Find the columns' roles and, if it ``chooses``, the window. That waits while the model knows more than the data."""
        world, window, goal = task.world, task.policy.window, task.mask(goals.goal_columns(task.policy.layout)[1])
        declared = task.mask(task.exogenous) | goal
        is_due = self.is_outdated or len(replay) >= GROWTH * self.n_at_history
        if drift.missing_share(len(replay), replay, world) > 0 or not is_due:
            world.is_exogenous |= declared
            return window
        self.n_at_history, roles = len(replay), find_roles(data, window, declared)
        is_judged = ~roles.is_exogenous
        # On other steps the model may be wrong merely because they are unlike any that it has learned from.
        learned = data.take((data.rows < replay.first_of_last(replay.ledger.n_new)) & ~data.is_held_out(holdout_ratio))
        # A model that explains its steps needs no past. One whose past is too short may only follow a trend.
        is_telling = world.n_fits > 0 and window.n_changes == 0
        if chooses and is_telling and 2 * len(learned.rows) > len(data.rows) * (1 - holdout_ratio):
            steps = learned.newest(MAX_ROWS).steps
            is_judged &= is_unexplained(world.assess(steps)[1][:, :-1], world.units().scale_changes(steps.obs, steps.next_obs))
        own = mean_step(task) if world.n_fits > 0 else None
        if chooses and (wider := choose_window(data, window, is_judged, roles.is_exogenous, plans, own)) != window:
            window, roles = wider, find_roles(data, wider, declared)
        th._foreach_copy_([world.is_exogenous, world.is_cause, world.is_held], [roles[0], roles[1] & ~goal, roles[2]])
        return window

    @th.no_grad()
    def prepare(
        self,
        task: Task,
        replay: Replay,
        regimes: drift.Regimes,
        data: Sequences,
        steps: Steps,
        holdout_ratio: float,
        is_trained: bool,
    ) -> Lesson:
        """Renew the scales, and fill ``steps``: with the real ones, and then with any that are made up."""
        world, missing = task.world, drift.missing_share(len(replay), replay, task.world)
        unpriced = 0.0 if data.is_priced.all() else drift.missing_share(int(data.is_priced.sum()), replay, world)
        regimes.is_settled |= missing == unpriced == 0
        data = data if data.is_priced.all() else drift.repriced(task, data, unpriced)
        is_held, ahead, made_up = data.is_held_out(holdout_ratio), data.ahead(), []
        teaches = [th.stack([~is_held & data.has_outcome, data.is_priced], dim=1)]
        if goals.goal_columns(task.policy.layout)[0] and task.rules.reward_fn is not None:
            made_up.append(goals.in_hindsight(task, data.steps, ahead))
            teaches.append(teaches[0])
        if missing > 0:
            made_up.append(drift.rehearsal(task, missing, None if regimes.is_settled else data.steps))
            teaches.append(teaches[0].new_ones(len(made_up[-1].obs), 2))
        everything, flags = data.steps.join(*made_up) if made_up else data.steps, th.cat(teaches)
        world.rescale(everything, has_all_data=missing == 0)
        if missing == 0:
            task.policy.rescale(everything.obs, is_trained)
            # No faster than the data changes, so that the network can follow.
            world.dynamics.lean.lerp_(world.dynamics.due_lean, min(2 * replay.ledger.n_new / len(replay), 1))
        recent = data.rows.topk(min(max(len(ahead) // 10, LEAST_RECENT), MOST_RECENT, len(ahead))).indices
        steps.fill(world.window, everything, flags, th.nn.functional.pad(ahead, (0, len(flags) - len(ahead))), recent)
        taught = (flags[:, 0] | ~flags[:, 0].any()).nonzero().flatten()
        # What lies before an episode's start is unknown, and the zeros that stand for it would bias a regression.
        taught = taught[world.window.is_filled(everything.obs[taught])]
        regressed = everything.take(taught[losses.spaced(len(taught), MAX_REGRESSION)])
        if missing > 0:
            world.recentre(regressed)
        world.dynamics.before_fit(*world.units().scale_steps(regressed))
        held = (is_held & (data.has_outcome | ~data.has_outcome[is_held].any())).nonzero().flatten()
        held = held[data.rows[held].argsort(stable=True)]
        return Lesson(data, data.steps.take(held[losses.spaced(len(held), N_VISITED)]), missing)

    @th.no_grad()
    def measure(self, task: Task, replay: Replay, lesson: Lesson, calibrate: bool) -> dict[str, float]:
        """Keep what rollouts, limits and the watch for drift need to know of the model's errors. Returns figures to log."""
        world, (data, holdout, missing), units = task.world, lesson, task.world.units()
        world.dynamics.after_fit(*units.scale_steps(holdout))
        predicted, errors = world.assess(holdout)
        sample = data.steps.take(th.randint(len(data.rows), (N_VISITED,)))
        n_kept = round(missing * N_VISITED)
        world.visited[n_kept:] = sample.obs[n_kept:]
        if missing == 0:
            world.n_fitted_on = len(replay)
            world.usual_error.copy_(drift.usual_limit(errors))
            world.held_out_errors.copy_((errors[:, :-1] * units.change_std)[th.arange(N_VISITED) % len(errors)])
            deviations = world.predict(sample.obs, sample.action).epistemic_std
            world.familiar.copy_(losses.familiar_deviations(deviations, 0.9))
            world.trusted.copy_(losses.familiar_deviations(deviations, 0.99))
            th._foreach_copy_(
                [world.action_fit, world.action_spread], explain_actions(units.scale_states(sample.obs), sample.action)
            )
        moves = (units.change_std > 0) | (units.change_std == 0).all()
        z_scores = (errors[:, :-1] / predicted.total_std.clamp(min=1e-12))[:, moves].flatten()
        world.temperature.fill_(losses.fit_temperature(z_scores) if calibrate else 1.0)
        changes = units.change_mean + units.change_std * predicted.mean, (holdout.next_obs - holdout.obs)[:, : len(moves)]
        against_no_change = float(losses.error_against_no_change(*(change[:, moves] for change in changes)))
        world.n_fits, self.n_trained = world.n_fits + 1, 0.0
        self.complain(
            model=diagnostics.model_complaint(against_no_change, len(errors)),
            # Older steps may have been paid by a reward that the user has since replaced.
            reward_fn=diagnostics.reward_complaint(task, replay.newest(min(replay.ledger.n_new, drift.ENOUGH_DATA))),
            termination_fn=diagnostics.termination_complaint(task, data.steps),
            reward=diagnostics.reward_spike_complaint(data.steps),
            limit=diagnostics.limit_complaint(task, data.steps),
        )
        return {
            "holdout_error": float(errors[:, :-1][:, moves].square().mean()),
            "error_vs_no_change": against_no_change,
            "disagreement": float(losses.disagreement(predicted.epistemic_std).mean()),
            "calibration": float(losses.calibration_score(z_scores / world.temperature)),
            "temperature": float(world.temperature),
        }
