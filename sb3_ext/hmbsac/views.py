"""What ``sb3-ext inspect`` shows of MBSAC and HMBSAC: the model against episodes that it has never seen, and its responses."""

import numpy as np
import torch as th
from matplotlib.figure import Figure
from torch import Tensor

from sb3_ext.common import playing
from sb3_ext.common.normalization import ObservationStatistics
from sb3_ext.common.spaces import SpacesOnly, concatenate
from sb3_ext.demonstrations.loading import DemonstrationsLike, describe, load_demonstrations
from sb3_ext.hmbsac.actions import Levels
from sb3_ext.hmbsac.forecast import Forecaster, follow
from sb3_ext.hmbsac.imagine import Noise, unroll
from sb3_ext.hmbsac.limits import parse_bounds
from sb3_ext.hmbsac.mbsac import MBSAC
from sb3_ext.hmbsac.model import losses
from sb3_ext.offpolicy.transitions import Transitions
from sb3_ext.viewing import MAX_EPISODE_STEPS, MAX_PANELS, ViewOptions, panels

HORIZON, N_PARTICLES, MAX_STRETCHES = 25, 200, 100
# A step response follows a move of this share of an action's range, for this many steps, from this many real states.
STEP_SIZE, RESPONSE_LENGTH, N_STARTS = 0.1, 60, 64


@th.no_grad()
def figures(model: MBSAC, options: ViewOptions) -> dict[str, Figure]:
    if model.world_model.n_fits == 0:
        raise ValueError("This agent has never fitted its model, so there is nothing to show.")
    if options.episodes is not None:
        episodes = _logged(model, options.episodes)[: options.n_episodes]
    elif model.env is None:
        raise ValueError("Name an environment to play with --env, or held-out logs with --demonstrations.")
    else:
        episodes = [play(model) for _ in range(options.n_episodes)]
    forecaster = Forecaster(model._task().simulator(), None, seed=0)
    return {
        "calibration": _calibration(model, episodes),
        "rollout_error": _rollout_error(forecaster, episodes),
        "trajectories": _trajectories(model, forecaster, max(episodes, key=lambda episode: len(episode.action)), options),
        "step_responses": _step_responses(model, episodes, options),
    }


def _episode(model: MBSAC, obs: Tensor, actions: np.ndarray) -> Transitions:
    """From (steps + 1, size) observations and the actions in the environment's units. It holds no rewards."""
    zeros = obs.new_zeros(len(actions))
    steps = Transitions(obs[:-1], model.policy.to_vectors(actions), zeros, obs[1:], zeros)
    return model.policy.window.fill(steps, th.arange(len(actions), device=obs.device))


def play(model: MBSAC) -> Transitions:
    assert model.env is not None
    steps = list(playing.play(model.env, playing.acting(model, deterministic=False), max_steps=MAX_EPISODE_STEPS))
    seen = concatenate([steps[0].obs, *(step.next_obs for step in steps)])
    obs = model.policy.layout.flatten(ObservationStatistics(model.get_vec_normalize_env()).unnormalize(seen), model.device)
    return _episode(model, obs, np.concatenate([step.action for step in steps]))


def _logged(model: MBSAC, source: DemonstrationsLike) -> list[Transitions]:
    data = load_demonstrations(
        source, model.env or SpacesOnly(model.observation_space, model.action_space), exact_actions=True
    )
    if data.actions is None or not data.has_outcome.any():
        raise ValueError(f"{describe(source)}: it has no actions, or no observations that follow them.")
    obs, next_obs = (model.policy.layout.flatten(seen, model.device) for seen in (data.observations, data.next_observations))
    spans = zip([0, *data.ends], data.ends - ~data.has_outcome[data.ends - 1], strict=False)
    return [
        _episode(model, th.cat([obs[first, None], next_obs[first:end]]), data.actions[first:end])
        for first, end in spans
        if end > first
    ]


def _particles(forecaster: Forecaster, stretch: Transitions, n: int) -> Tensor:
    """(steps, n, size) observations from its first state, under its real actions and exogenous columns."""
    world, size = forecaster.world, forecaster.world.window.obs_size
    known = th.where(world.is_exogenous, stretch.next_obs[:, None, :size], th.nan)
    actor = follow(lambda step, state: stretch.action[step].expand(n, -1))
    noise = forecaster.noise(len(stretch.action), n, known)
    return unroll(forecaster.simulator, actor, stretch.obs[0].expand(n, -1), noise).states[1:, :, :size]


def _calibration(model: MBSAC, episodes: list[Transitions]) -> Figure:
    world = model.world_model
    predicted, errors = world.assess(Transitions.join(*episodes))
    z_scores = (errors / predicted.total_std)[:, :-1].flatten().cpu()
    temperature, levels = float(world.temperature), th.linspace(0, 1, 21)
    figure = Figure((5.5, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], "k:", label="perfect")
    for label, scores in ((f"temperature {temperature:.2f}", z_scores / temperature), ("no temperature", z_scores)):
        axes.plot(
            levels, losses.coverage(scores, levels), ".-", label=f"{label} (score {losses.calibration_score(scores):.3f})"
        )
    axes.set(
        title="Calibration on fresh episodes", xlabel="Probability of the central interval", ylabel="Share of outcomes inside"
    )
    axes.legend()
    return figure


def _rollout_error(forecaster: Forecaster, episodes: list[Transitions]) -> Figure:
    horizon, size = min(HORIZON, max(len(episode.action) for episode in episodes)), forecaster.world.window.obs_size
    spans = [(episode, first) for episode in episodes for first in range(len(episode.action) - horizon + 1)]
    stretches = [episode.take(slice(first, first + horizon)) for episode, first in spans[:: -(-len(spans) // MAX_STRETCHES)]]
    particles = th.stack([_particles(forecaster, stretch, 20) for stretch in stretches])
    real, starts = (th.stack([getattr(stretch, name)[:, :size] for stretch in stretches]) for name in ("next_obs", "obs"))
    scale = real.flatten(0, 1).std(0, correction=0).clamp(min=1e-6)
    figure = Figure((5.5, 4.5), layout="constrained")
    axes = figure.subplots()
    curves = {
        "model's error": particles.mean(2) - real,
        "its own estimate": particles.std(2),
        "assuming no change": starts[:, :1] - real,
    }
    for label, error in curves.items():
        axes.semilogy(range(1, horizon + 1), (error / scale).square().mean((0, 2)).sqrt().cpu(), ".-", label=label)
    axes.set(title="Error under the real actions", xlabel="Rollout length", ylabel="RMS error / deviation of the state")
    axes.legend()
    return figure


def _trajectories(model: MBSAC, forecaster: Forecaster, episode: Transitions, options: ViewOptions) -> Figure:
    episode, bands = episode.take(slice(4 * HORIZON)), []
    for first in range(0, len(episode.action), HORIZON):
        particles = _particles(forecaster, episode.take(slice(first, first + HORIZON)), N_PARTICLES).cpu().numpy()
        bands.append((first + 1 + np.arange(len(particles)), np.quantile(particles, [0.025, 0.5, 0.975], axis=1)))
    names, real = options.names(model.policy.layout.size)[:MAX_PANELS], th.cat([episode.obs[:1], episode.next_obs]).cpu()
    figure, all_axes = panels(len(names))
    for dim, (axes, name) in enumerate(zip(all_axes, names, strict=True)):
        axes.plot(real[:, dim], "k")
        for steps, (low, median, high) in bands:
            axes.plot(steps, median[:, dim], "C1--")
            axes.fill_between(steps, low[:, dim], high[:, dim], color="C1", alpha=0.25, linewidth=0)
        for bound in parse_bounds(model.observation_limits, model.policy.layout):
            if bound.column == dim:
                axes.axhline(bound.value, color="C3", label="limit")
                axes.legend()
        axes.set_title(name, parse_math=False)
        axes.set_xlabel("Step")
    figure.suptitle(f"Real (black) and the particles' 95% band (orange),\nrestarted every {HORIZON} steps")
    return figure


def step_responses(model: MBSAC, steps: Transitions) -> Tensor:
    """(dim(a), steps, size) what a lasting move of each action changes, on average over real states.

    It is for one unit of a Box's action. For a choice, it is for holding that alternative instead of the one that was taken.
    """
    actions, simulator = model.policy.actions, model._task().simulator()
    steps = steps.take(th.linspace(0, len(steps.obs) - 1, N_STARTS).long())
    still = steps.obs.new_zeros(RESPONSE_LENGTH, N_STARTS, model.policy.layout.size)
    noise = Noise([model.world_model.dynamics.whole()] * RESPONSE_LENGTH, still, still)

    def course(action: Tensor) -> Tensor:
        return unroll(simulator, follow(lambda step, state: action), steps.obs, noise).states[..., : still.shape[-1]].mean(1)

    responses = []
    for column, axis in enumerate(th.eye(actions.size, device=still.device)):
        if isinstance(actions, Levels):
            half = STEP_SIZE if actions.counts is None else max(STEP_SIZE, 1 / float(actions.counts[column]))
            above, below = (actions.nearest((steps.action + sign * half * axis).clamp(-1, 1)) for sign in (1, -1))
            moved = (actions.to_env(above) - actions.to_env(below))[:, column].mean()
            responses.append((course(above) - course(below)) / moved)
        else:
            responses.append(course(actions.nearest(steps.action + 2 * axis)) - course(steps.action))
    return th.stack(responses)


def _step_responses(model: MBSAC, episodes: list[Transitions], options: ViewOptions) -> Figure:
    responses, names = step_responses(model, Transitions.join(*episodes)).cpu(), options.names(model.policy.layout.size)
    shown = (~model.world_model.is_exogenous).nonzero().flatten().tolist()[:MAX_PANELS] or [0]
    is_box = isinstance(model.policy.actions, Levels)
    figure, all_axes = panels(len(shown))
    for dim, axes in zip(shown, all_axes, strict=True):
        for index, response in enumerate(responses):
            axes.plot(response[:, dim], ".-", markersize=3, label=f"{'action' if is_box else 'choice'} {index}")
        axes.axhline(0, color="k", linewidth=0.5)
        axes.set_title(names[dim], parse_math=False)
        axes.set_xlabel("Steps since the move")
    all_axes[0].legend()
    figure.suptitle("The model's response to a lasting move" + (",\nper unit of the action" if is_box else ""))
    return figure
