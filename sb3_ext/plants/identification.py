"""Reads a plant's structure off its data with cheap regressions: how much past matters, and what is set from outside."""

import math
from typing import NamedTuple

import torch as th
from torch import Tensor
from torch.nn import functional as F

from sb3_ext.offpolicy.networks import MLPFunction, StackedMLP
from sb3_ext.offpolicy.transitions import Transitions
from sb3_ext.plants.replay import Sequences
from sb3_ext.world.history import Window
from sb3_ext.world.model import WorldModel

LAGS = (0, 1, 2, 4, 8, 12, 16, 24, 32)
MIN_ROWS, MAX_ROWS, MAX_COLUMNS, ROWS_PER_COLUMN, MAX_RANDOM_FEATURES, N_FOLDS = 100, 4000, 400, 5, 200, 5
# Errors are summed over this many steps. Those of a missing state then add up, and those of a sensor's noise cancel.
SUMMED = 8
# A past is worth having if, for some observation, it explains this share of the whole variance, and leaves at most this
# share of the error: the first for past actions alone, the second with past observations. These must do more, since they
# tell a small model of impacts and friction even where the observation is the whole state.
LEAST_GAIN, DEAD_TIME, HIDDEN_STATE = 0.1, 0.5, 0.15
# A shorter window, or a model without some input, is as good if its error is no more than this factor and this share larger.
AS_GOOD, NEGLIGIBLE = 1.15, 0.003
# A column is held if it keeps its exact value on this share of the steps.
HELD_SHARE = 0.8
MIN_JUMPS = 5
N_NETWORK_FOLDS, NETWORK_STEPS = 3, 600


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


class Regression:
    """Ridge regressions of (n, targets) on any of (n, columns), judged by cross-validation over whole stretches."""

    def __init__(self, columns: Tensor, targets: Tensor) -> None:
        self.folds = F.pad(columns, (0, 1), value=1.0).double().chunk(N_FOLDS)
        self.targets = _standardised(targets).double()
        grams = th.stack([fold.T @ fold for fold in self.folds])
        moments = th.stack([x.T @ y for x, y in zip(self.folds, self.targets.chunk(N_FOLDS), strict=True)])
        self.grams, self.moments = grams.sum(0) - grams, moments.sum(0) - moments

    def errors(self, used: Tensor) -> Tensor:
        """The (targets,) ``summed_share`` of the errors, for a mask of the columns."""
        used = F.pad(used, (0, 1), value=True)
        gram = self.grams[:, used][:, :, used]
        weights = th.linalg.solve(gram + 0.1 * th.eye(gram.shape[1], device=gram.device), self.moments[:, used])
        errors = self.targets - th.cat([fold[:, used] @ weight for fold, weight in zip(self.folds, weights, strict=True)])
        return summed_share(errors, self.targets)


def network_errors(inputs: Tensor, targets: Tensor, used: Tensor) -> Tensor:
    """``Regression.errors`` by small neural networks, for each of the (n, columns) masks in ``used``: (n, targets)."""
    targets, n_rows, device = _standardised(targets), len(inputs), inputs.device
    folds = th.arange(n_rows, device=device) * N_NETWORK_FOLDS // n_rows
    # One network for each mask and fold.
    masks, left_out = (
        used.repeat_interleave(N_NETWORK_FOLDS, 0)[:, None],
        th.arange(N_NETWORK_FOLDS, device=device).repeat(len(used)),
    )
    with th.random.fork_rng([]), th.enable_grad():
        th.default_generator.manual_seed(0)
        networks = StackedMLP(len(masks), [inputs.shape[1], 64, 64, targets.shape[1]], MLPFunction(F.silu)).to(device)
        optimizer = th.optim.Adam(networks.parameters(), 1e-2, fused=True)
        schedule = th.optim.lr_scheduler.CosineAnnealingLR(optimizer, NETWORK_STEPS)
        for rows in th.randint(n_rows, (NETWORK_STEPS, 128)).to(device):
            errors = F.smooth_l1_loss(
                networks(inputs[rows] * masks), targets[rows].expand(len(masks), -1, -1), reduction="none"
            )
            optimizer.zero_grad()
            (errors.mean(-1) * (folds[rows] != left_out[:, None])).mean().backward()
            optimizer.step()
            schedule.step()
    predicted = networks(inputs * masks).detach().unflatten(0, (len(used), -1))[:, folds, th.arange(n_rows, device=device)]
    return th.stack([summed_share(targets - each, targets) for each in predicted])


def is_unexplained(errors: Tensor, changes: Tensor) -> Tensor:
    """(size,) whether a model with these (n, size) errors of the (n, size) changes leaves a past anything to gain."""
    return summed_share(errors, changes - changes.mean(0)) > LEAST_GAIN


def _gains(errors: Tensor, present: Tensor, remaining: float = DEAD_TIME) -> Tensor:
    # An error above 1 is a failure of the fit, since a constant would do better.
    present = present.clamp(max=1)
    return (errors < remaining * present) & (errors < present - LEAST_GAIN)


def _is_as_good(errors: Tensor, best: Tensor) -> bool:
    return bool((errors <= AS_GOOD * best + NEGLIGIBLE).all())


def choose_window(data: Sequences, window: Window, is_judged: Tensor) -> Window:
    """The shortest window that predicts as well as any, or ``window`` if none is clearly better. It never shrinks.

    :param is_judged: A mask of the observations whose prediction counts.
    """
    data, n = data.newest(MAX_ROWS), window.obs_size
    affordable = min(len(data.ages) / ROWS_PER_COLUMN / 2, MAX_COLUMNS) / (n + window.action_size)
    longest = max(lag for lag in LAGS if lag <= min(affordable, int(data.ages.median())))
    if len(data.ages) < MIN_ROWS or longest <= min(window[2:]) or not is_judged.any():
        return window
    widest = Window(n, window.action_size, longest, longest)
    plain = data.steps._replace(obs=data.steps.obs[:, :n], next_obs=data.steps.next_obs[:, :n])
    # The steps with which a sequence starts have no past to tell the windows apart by.
    steps = widest.fill(plain, data.ages).take(data.ages >= min(longest, int(data.ages.float().quantile(0.25))))
    states, actions = _standardised(steps.obs), _standardised(steps.action)
    always = th.cat([actions, _random_features(th.cat([states[:, :n], actions], 1))], 1)
    changes = (steps.next_obs - steps.obs)[:, :n][:, is_judged]
    regression, whole = Regression(th.cat([states, always], 1), changes), (plain.next_obs - plain.obs)[:, is_judged]
    # Errors count against all that the plant does, also if it does most of that as a sequence starts.
    share = summed_share(changes - changes.mean(0), whole - whole.mean(0)).clamp(max=1)

    def used(n_changes: int, n_actions: int) -> Tensor:
        mask = F.pad(th.zeros(widest.size, dtype=th.bool, device=states.device), (0, always.shape[1]), value=True)
        mask[Window(n, window.action_size, min(n_changes, longest), min(n_actions, longest)).columns_in(widest)] = True
        return mask

    def errors(n_changes: int, n_actions: int) -> Tensor:
        return share * regression.errors(used(n_changes, n_actions))

    def at_least(present: int) -> list[int]:
        return sorted({max(lag, present) for lag in LAGS if lag <= longest})

    present = errors(*window[2:])
    tried = {lag: errors(max(lag, window.n_changes), max(lag, window.n_actions)) for lag in at_least(0)}
    lag = min(tried, key=lambda lag: float(tried[lag].sum()))
    gains = _gains(tried[lag], present)
    if not gains.any():
        return window
    best, most_changes = tried[lag][gains], max(lag, window.n_changes)
    n_actions = next(m for m in at_least(window.n_actions) if _is_as_good(errors(most_changes, m)[gains], best))
    n_changes = next(k for k in at_least(window.n_changes) if _is_as_good(errors(k, n_actions)[gains], best))
    # A past also makes up for a regression's lack of power, so networks must confirm the gain.
    inputs = th.cat([states, actions], 1)
    masks = th.stack([used(n_changes, n_actions), used(window.n_changes, n_actions), used(*window[2:])])[:, : inputs.shape[1]]
    with_past, with_actions, without = share * network_errors(inputs[:, masks[0]], changes, masks[:, masks[0]])
    is_confirmed = ((_gains(with_actions, without) | _gains(with_past, without, HIDDEN_STATE)) & gains).any()
    return Window(n, window.action_size, n_changes, n_actions) if is_confirmed else window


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
    is_exogenous, is_cause = declared.clone(), th.ones_like(declared)
    for column in (is_held & ~declared).nonzero().flatten().tolist():
        is_exogenous[column] = is_redrawn(data.steps, column)
    doubted = is_exogenous & (steps.obs[:, :n] != steps.obs[0, :n]).any(0)
    if is_exogenous.all() or not doubted.any() or len(changes) < MIN_ROWS:
        return Roles(is_exogenous, is_cause, is_held)

    inputs, targets = _standardised(th.cat([steps.obs, steps.action], 1)), changes[:, ~is_exogenous]
    # The observation that each input stems from, or -1.
    sources = th.arange(n, device=declared.device).float()
    sources = F.pad(window.spread(sources, sources, -1.0, -1.0), (0, window.action_size), value=-1.0).long()

    def errors(causes: Tensor) -> Tensor:
        kept = inputs * F.pad(causes, (0, 1), value=True)[sources]
        columns = th.cat([kept, _random_features(kept)], 1)
        return Regression(columns, targets).errors(th.ones_like(columns[0], dtype=th.bool))

    # Three regressions, however many columns are in doubt.
    best = errors(is_cause)
    if _is_as_good(errors(~doubted), best):
        return Roles(is_exogenous, ~doubted, is_held)
    is_needed = ~doubted | (is_significant(inputs, targets) & (sources == th.arange(n, device=sources.device)[:, None])).any(1)
    return Roles(is_exogenous, is_needed if _is_as_good(errors(is_needed), best) else is_cause, is_held)


def is_significant(inputs: Tensor, targets: Tensor) -> Tensor:
    """(inputs,) whether a linear regression of some target would be clearly worse without each of these standardised inputs."""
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
