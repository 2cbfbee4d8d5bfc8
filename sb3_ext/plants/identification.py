"""Reads a plant's structure off its data with cheap regressions: how much past matters, and what is set from outside."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch as th
from torch import Tensor
from torch.nn import functional as F

from sb3_ext.offpolicy.networks import MLPFunction, StackedMLP
from sb3_ext.offpolicy.transitions import Transitions
from sb3_ext.plants.accuracy import Predict, errors_ahead
from sb3_ext.plants.replay import Sequences
from sb3_ext.world.history import Window
from sb3_ext.world.model import N_AHEAD, WorldModel

LAGS = (0, 1, 2, 4, 8, 12, 16, 24, 32)
MIN_ROWS, MAX_ROWS, MAX_COLUMNS, ROWS_PER_COLUMN, MAX_RANDOM_FEATURES, N_FOLDS = 100, 4000, 400, 5, 200, 4
# Errors are summed over this many steps. Those of a missing state then add up, and those of a sensor's noise cancel.
SUMMED = 8
# A model leaves a past nothing to gain if its errors are under this share of the variance.
LEAST_GAIN = 0.1
# A past is worth having if it leaves at most this share of some observation's errors many steps ahead.
HIDDEN_STATE = 0.15
# A model without some input is as good if its error is no more than this factor and this share larger.
AS_GOOD, NEGLIGIBLE = 1.15, 0.003
# Otherwise it must do better for half of the observations, by the first factor and share. By the second pair, a shorter one
# is as good. An actor's updates slow down with a window, and its users must carry a state, so it asks for more than a planner.
OF_ACTOR, OF_PLANNER = ((1.35, 0.02), (AS_GOOD, NEGLIGIBLE)), ((1.1, 1e-3), (1.03, 1e-4))
# A column is held if it keeps its exact value on this share of the steps.
HELD_SHARE = 0.8
MIN_JUMPS = 5
NETWORK_STEPS, N_STARTS = 400, 40


def _standardised(columns: Tensor) -> Tensor:
    std, mean = th.std_mean(columns, 0, correction=0)
    return ((columns - mean) / std).nan_to_num(0.0, 0.0, 0.0).clamp(-10, 10)


def _random_features(inputs: Tensor) -> Tensor:
    """They let a linear regression follow a smooth nonlinear plant. They are the same at every call."""
    n = min(len(inputs) // (2 * ROWS_PER_COLUMN), MAX_RANDOM_FEATURES)
    weights = th.randn(inputs.shape[1] + 1, n, generator=th.Generator().manual_seed(0)).to(inputs)
    return (inputs @ weights[1:] / max(inputs.shape[1], 1) ** 0.5 + weights[0]).tanh()


def summed_share(errors: Tensor, targets: Tensor) -> Tensor:
    """(columns,) the mean square of (n, columns) errors, summed over some steps, as a share of that of the targets."""
    summed = [x.unfold(0, min(SUMMED, len(x)), 1).sum(-1).square().mean(0) for x in (errors, targets)]
    return (summed[0] / summed[1]).nan_to_num(0.0)


def _fold_fits(columns: Tensor, targets: Tensor) -> Callable[[Tensor], Tensor]:
    """From a mask of the columns to (folds, columns + 1, targets) ridge regressions, each without one stretch of the rows."""
    folds = F.pad(columns, (0, 1), value=1.0).double().tensor_split(N_FOLDS)
    grams = th.stack([fold.T @ fold for fold in folds])
    moments = th.stack([x.T @ y for x, y in zip(folds, targets.double().tensor_split(N_FOLDS), strict=True)])

    def fit(used: Tensor) -> Tensor:
        used, weights = F.pad(used, (0, 1), value=True), th.zeros_like(moments)
        gram = (grams.sum(0) - grams)[:, used][:, :, used] + 0.1 * th.eye(int(used.sum()), device=used.device)
        weights[:, used] = th.linalg.solve(gram, (moments.sum(0) - moments)[:, used])
        return weights.float()

    return fit


def _regression_errors(columns: Tensor, targets: Tensor) -> Tensor:
    """The (targets,) ``summed_share`` of a regression's errors on stretches that it has not seen."""
    targets, folds = _standardised(targets), F.pad(columns, (0, 1), value=1.0).tensor_split(N_FOLDS)
    weights = _fold_fits(columns, targets)(th.ones_like(columns[0], dtype=th.bool))
    return summed_share(targets - th.cat([fold @ weight for fold, weight in zip(folds, weights, strict=True)]), targets)


def _fold_networks(inputs: Tensor, targets: Tensor, masks: Tensor) -> Callable[[Tensor], Tensor]:
    """Small networks as a function of (masks · folds, batch, columns), each trained without one stretch of the rows."""
    folds = th.cat([th.full_like(part, fold) for fold, part in enumerate(inputs[:, 0].tensor_split(N_FOLDS))])
    left_out, masks = th.arange(N_FOLDS).to(folds).repeat(len(masks))[:, None], masks.repeat_interleave(N_FOLDS, 0)[:, None]
    with th.random.fork_rng([]), th.enable_grad():
        th.default_generator.manual_seed(0)
        networks = StackedMLP(len(masks), [inputs.shape[1], 48, 48, targets.shape[1]], MLPFunction(F.silu)).to(inputs.device)
        optimizer = th.optim.Adam(networks.parameters(), 1e-2, fused=True)
        schedule = th.optim.lr_scheduler.CosineAnnealingLR(optimizer, NETWORK_STEPS)
        for rows in th.randint(len(inputs), (NETWORK_STEPS, 96)).to(inputs.device):
            guesses = networks(inputs[rows] * masks)
            errors = F.smooth_l1_loss(guesses, targets[rows].expand_as(guesses), reduction="none")
            optimizer.zero_grad()
            (errors.mean(-1) * (folds[rows] != left_out)).mean().backward()
            optimizer.step()
            schedule.step()
    return lambda rows: networks(rows * masks).detach()


def is_unexplained(errors: Tensor, changes: Tensor) -> Tensor:
    """(size,) whether a model with these (n, size) errors of the (n, size) changes leaves a past anything to gain."""
    return summed_share(errors, changes - changes.mean(0)) > LEAST_GAIN


def _is_as_good(errors: Tensor, best: Tensor) -> bool:
    return bool((errors <= AS_GOOD * best + NEGLIGIBLE).all())


def _affordable(data: Sequences, window: Window) -> list[int]:
    most = min(len(data.ages) / ROWS_PER_COLUMN / 2, MAX_COLUMNS) / sum(window[:2])
    return [lag for lag in LAGS if lag <= min(most, int(data.ages.median()))]


def _refilled(data: Sequences, window: Window) -> Sequences:
    """The newest steps, with the states of another window."""
    data, n = data.newest(MAX_ROWS).renumbered(), window.obs_size
    plain = data.steps._replace(obs=data.steps.obs[:, :n], next_obs=data.steps.next_obs[:, :n])
    return data._replace(steps=window.fill(plain, data.ages))


class _Trial:
    """Cross-validates windows up to the ``widest``, by their errors many steps ahead as shares of those of no change."""

    def __init__(self, data: Sequences, widest: Window, is_known: Tensor) -> None:
        data = _refilled(data, widest)
        # The steps with which a sequence starts have no past to tell the windows apart by.
        data = data.take(data.ages >= min(widest.length, int(data.ages.float().quantile(0.25)))).renumbered()
        self.steps, self.widest, self.is_known, n = data.steps, widest, is_known, widest.obs_size
        self.changes = (self.steps.next_obs - self.steps.obs)[:, :n] * ~is_known
        self.spread, self.centre = th.std_mean(th.cat([self.steps.obs, self.steps.action], 1), 0)
        self.inputs = self._scaled(self.steps.obs, self.steps.action)
        self.fit, ahead = _fold_fits(self.inputs, _standardised(self.changes)), data.ahead()
        folds = th.arange(len(ahead), device=ahead.device).tensor_split(N_FOLDS)
        length = min(N_AHEAD, *(int(ahead[fold].median()) for fold in folds))
        starts = [fold[ahead[fold] >= length] for fold in folds]
        first = th.cat([rows[th.linspace(0, len(rows) - 1, N_STARTS).long()] for rows in starts])
        self.rows = first + th.arange(length, device=ahead.device)[:, None]
        self.of_no_change = (self.steps.next_obs[self.rows] - self.steps.obs[first])[..., :n].square().mean((0, 1))

    def _scaled(self, state: Tensor, action: Tensor) -> Tensor:
        return ((th.cat([state, action], 1) - self.centre) / self.spread).nan_to_num(0.0, 0.0, 0.0).clamp(-10, 10)

    def _mask(self, lags: tuple[int, int]) -> Tensor:
        mask = th.arange(self.inputs.shape[1], device=self.inputs.device) >= self.widest.size
        return mask.index_fill(0, Window(*self.widest[:2], *lags).columns_in(self.widest).to(mask.device), True)

    def _errors(self, function: Callable[[Tensor], Tensor], n_models: int) -> Tensor:
        std, mean = th.std_mean(self.changes, 0, correction=0)

        def predict(state: Tensor, action: Tensor) -> Tensor:
            scaled = function(self._scaled(state, action).unflatten(0, (-1, N_STARTS))).flatten(0, 1)
            return state[:, : len(std)] + mean + std * scaled

        return self._shares(predict, n_models)

    def _shares(self, predict: Predict, n_models: int) -> Tensor:
        """(models, folds, observations) for those that are not known."""
        squares = errors_ahead(predict, self.widest, self.steps, self.rows.repeat(1, n_models), self.is_known)
        return (squares.unflatten(1, (n_models, N_FOLDS, -1)).mean((0, 3)) / self.of_no_change)[..., ~self.is_known]

    def by_model(self, predict: Predict, window: Window) -> Tensor:
        columns = window.columns_in(self.widest).to(self.inputs.device)
        with th.no_grad():
            return self._shares(lambda state, action: predict(state[:, columns], action), 1)[0]

    def by_regression(self, windows: list[tuple[int, int]]) -> Tensor:
        weights = th.cat([self.fit(self._mask(lags)) for lags in windows])
        return self._errors(lambda inputs: F.pad(inputs, (0, 1), value=1.0) @ weights, len(windows))

    def by_network(self, windows: list[tuple[int, int]]) -> Tensor:
        masks = th.stack([self._mask(lags) for lags in windows])
        used = masks.any(0)
        networks = _fold_networks(self.inputs[:, used], _standardised(self.changes), masks[:, used])
        return self._errors(lambda inputs: networks(inputs[..., used]), len(windows))


def pooled(shares: Tensor, n_folds: int = N_FOLDS) -> Tensor:
    """(models, observations) the mean of so many of the least (models, folds, observations), and at most 1."""
    return shares.sort(1).values[:, :n_folds].mean(1).nan_to_num(0.0, 1.0).clamp(max=1)


def choose_window(
    data: Sequences, window: Window, is_judged: Tensor, is_known: Tensor, plans: bool = False, own: Predict | None = None
) -> Window:
    """The shortest window that forecasts as well as any, or ``window`` if none is clearly better. It never shrinks.

    :param is_judged: A mask of the observations that leave a past something to gain, and ``is_known`` of the exogenous ones.
    :param own: The present model, which may explain more without a longer past than a trial's small networks do.
    """
    data, present, (to_win, to_tie) = data.newest(MAX_ROWS), window[2:], OF_PLANNER if plans else OF_ACTOR
    lags = _affordable(data, window)
    if len(data.ages) < MIN_ROWS or lags[-1] <= min(present) or not is_judged.any():
        return window
    tried = [(max(lag, present[0]), max(lag, present[1])) for lag in lags]
    trial = _Trial(data, Window(*window[:2], *tried[-1]), is_known)

    def is_worth(errors: Tensor, without: Tensor) -> bool:
        is_hidden = (errors < HIDDEN_STATE * without) & (errors < without - LEAST_GAIN)
        return bool(is_hidden.any() | ((to_win[0] * errors + to_win[1] < without).float().mean() >= 0.5))

    def shortest(windows: list[tuple[int, int]], errors: Tensor, least: Tensor) -> tuple[int, int]:
        is_tied = errors[:, gains].mean(1) <= to_tie[0] * least[:, gains].mean(1).min() + to_tie[1]
        return windows[int(is_tied.int().argmax())]

    errors = pooled(trial.by_regression(tried))
    gains = to_tie[0] * errors.amin(0) + to_tie[1] < errors[0]
    if not (gains & is_judged[~is_known]).any() or not is_worth(errors.amin(0), errors[0]):
        return window
    best = shortest(tried, errors, errors)
    shorter = tried[: tried.index(best) + 1]
    best = shortest(fewer := [(best[0], n_actions) for _, n_actions in shorter], pooled(trial.by_regression(fewer)), errors)
    best = shortest(fewer := [(n_changes, best[1]) for n_changes, _ in shorter], pooled(trial.by_regression(fewer)), errors)
    # Past changes tell of a hidden state only beside the actions that went with them.
    best = best[0], max(best)
    # A past also makes up for a regression's lack of power, so networks must confirm the gain.
    windows = [present, tried[1], best]
    kinds = [trial.by_regression(windows), trial.by_network(windows)]
    models = [list(shares) for shares in zip(*kinds, strict=True)]
    if own is not None:
        models[0].append(trial.by_model(own, window))

    def least(index: int, n_folds: int = N_FOLDS) -> Tensor:
        return pooled(th.stack(models[index]), n_folds).amin(0)

    errors = th.stack([least(1), least(2)])
    index = windows.index(shortest(windows[1:], errors, errors))
    # On a stretch that lies apart from the others, any model may run away. So the gain must show on the easier half too.
    is_confirmed = all(is_worth(least(index, n), least(0, n)) for n in (N_FOLDS, N_FOLDS // 2))
    return Window(*window[:2], *windows[index]) if is_confirmed else window


class Roles(NamedTuple):
    """For each observation: whether it is set from outside, whether it acts on the others, and whether it seldom changes."""

    is_exogenous: Tensor
    is_cause: Tensor
    is_held: Tensor


def is_redrawn(steps: Transitions, column: int) -> bool:
    """Whether a held column jumps to lasting values that nothing in the state foretells.

    A sensor with a deadband is held too, but its new value lies near its old one. A switch has only one to jump to. What has
    not moved yet may be an object that nothing has pushed.
    """
    jumps = steps.next_obs[:, column] != steps.obs[:, column]
    n_jumps = int(jumps.sum())
    if n_jumps < MIN_JUMPS:
        return False
    if (jumps & jumps.roll(1)).sum() > n_jumps / 3 or len(steps.next_obs[jumps, column].unique()) == 1:
        return False
    new, before = _standardised(steps.next_obs[jumps, column]), _standardised(th.cat([steps.obs, steps.action], 1)[jumps])
    correlations = (new @ before / n_jumps).abs()
    return bool(correlations[column] < max(0.5, 2 / n_jumps**0.5) and correlations.max() < max(0.5, 4 / n_jumps**0.5))


def find_roles(data: Sequences, window: Window, declared: Tensor) -> Roles:
    """:param declared: A mask of the observations that the user calls exogenous."""
    steps, n = data.newest(MAX_ROWS).steps, window.obs_size
    changes = (steps.next_obs - steps.obs)[:, :n]
    is_held = (changes == 0).float().mean(0) >= HELD_SHARE
    is_exogenous = declared.clone()
    for column in (is_held & ~declared).nonzero().flatten().tolist():
        is_exogenous[column] = is_redrawn(data.steps, column)
    doubted = is_exogenous & (steps.obs[:, :n] != steps.obs[0, :n]).any(0)
    if is_exogenous.all() or not doubted.any() or len(changes) < MIN_ROWS:
        return Roles(is_exogenous, th.ones_like(declared), is_held)

    is_cause = _causes(data, window, is_exogenous, doubted)
    # With a short past, a setpoint seems to act on the plant, since it tells of earlier actions and of the load. A long one
    # would make up for a slow disturbance too, so it only judges the columns that jump.
    lag = min(_affordable(data, window)[-1], SUMMED)
    if (is_cause & doubted & is_held).any() and lag > min(window[2:]):
        longer = Window(*window[:2], max(window.n_changes, lag), max(window.n_actions, lag))
        is_cause &= _causes(data, longer, is_exogenous, doubted) | ~is_held
    return Roles(is_exogenous, is_cause, is_held)


def _causes(data: Sequences, window: Window, is_exogenous: Tensor, doubted: Tensor) -> Tensor:
    n, is_cause = window.obs_size, th.ones_like(doubted)
    steps = _refilled(data, window).steps
    steps = steps.take(window.is_filled(steps.obs))
    inputs, targets = (
        _standardised(th.cat([steps.obs, steps.action], 1)),
        (steps.next_obs - steps.obs)[:, :n][:, ~is_exogenous],
    )
    # The observation that each input stems from, or -1.
    sources = th.arange(n, device=doubted.device).float()
    sources = F.pad(window.spread(sources, sources, -1.0, -1.0), (0, window.action_size), value=-1.0).long()

    def errors(causes: Tensor) -> Tensor:
        kept = inputs * F.pad(causes, (0, 1), value=True)[sources]
        columns = th.cat([kept, _random_features(th.cat([kept[:, :n], kept[:, window.size :]], 1))], 1)
        return _regression_errors(columns, targets)

    # Three regressions, however many columns are in doubt.
    best = errors(is_cause)
    if _is_as_good(errors(~doubted), best):
        return ~doubted
    is_needed = ~doubted | (is_significant(inputs, targets) & (sources == th.arange(n, device=sources.device)[:, None])).any(1)
    return is_needed if _is_as_good(errors(is_needed), best) else is_cause


def is_significant(inputs: Tensor, targets: Tensor) -> Tensor:
    """(inputs,) whether a regression of some target would be clearly worse without each of these standardised inputs."""
    inputs, targets = inputs.double(), _standardised(targets).double()
    inverse = (inputs.T @ inputs + th.eye(inputs.shape[1], device=inputs.device)).inverse()
    weights = inverse @ inputs.T @ targets
    losses = weights.square() / inverse.diagonal()[:, None]
    return (losses > (AS_GOOD - 1) / SUMMED * (targets - inputs @ weights).square().sum(0)).any(1)


def explain_actions(states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """A regression of the actions on scaled states and a constant, and the deviation of each action that this leaves."""
    inputs, actions = F.pad(states, (0, 1), value=1.0).double(), actions.double()
    weights = th.linalg.solve(inputs.T @ inputs + 1e-3 * th.eye(inputs.shape[1], device=inputs.device), inputs.T @ actions)
    return weights.float(), (actions - inputs @ weights).square().mean(0).sqrt().float()


def excitation(data: Sequences, world: WorldModel) -> Tensor:
    """(dim(a),) the deviation of white noise that moves the actions as far as their own variation in the data did."""
    own = data.steps.action - world.usual_action(data.steps.obs)
    # The mean of |x − y| for two normal numbers is 2 / √π deviations.
    return (own.diff(dim=0).abs() * (data.ages[1:, None] > 0)).mean(0) * math.sqrt(math.pi) / 2
