"""What ``sb3-ext inspect`` shows of a world model: its forecasts of episodes that it has never seen, and its responses."""

from textwrap import shorten

import numpy as np
import torch as th
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox
from torch import Tensor

from sb3_ext.common import playing
from sb3_ext.common.normalization import ObservationStatistics
from sb3_ext.common.spaces import SpacesOnly, concatenate
from sb3_ext.demonstrations.loading import DemonstrationsLike, describe, load_demonstrations
from sb3_ext.offpolicy.compiler import eagerly
from sb3_ext.offpolicy.transitions import Transitions
from sb3_ext.plants import accuracy
from sb3_ext.plants.algorithm import ModelBased
from sb3_ext.plants.forecast import Forecaster
from sb3_ext.plants.limits import parse_bounds
from sb3_ext.viewing import MAX_EPISODE_STEPS, MAX_PANELS, ViewOptions, panels
from sb3_ext.world import losses
from sb3_ext.world.actions import Levels
from sb3_ext.world.imagine import judge

HORIZON, N_PARTICLES, MAX_STRETCHES = 25, 200, 100


@th.no_grad()
def figures(model: ModelBased, options: ViewOptions) -> dict[str, Figure]:
    return model_figures(model, episodes_to_judge(model, options), options)


def episodes_to_judge(model: ModelBased, options: ViewOptions) -> list[Transitions]:
    if model.world_model.n_fits == 0:
        raise ValueError("This agent has never fitted its model, so there is nothing to show.")
    if options.episodes is not None:
        return _logged(model, options.episodes)[: options.n_episodes]
    if model.env is None:
        raise ValueError("Name an environment to play with --env, or held-out logs with --demonstrations.")
    return [play(model) for _ in range(options.n_episodes)]


def model_figures(model: ModelBased, episodes: list[Transitions], options: ViewOptions) -> dict[str, Figure]:
    responses = accuracy.step_responses(model._task(), Transitions.join(*episodes)).cpu()
    forecaster = model._forecaster(seed=0)
    return {
        "calibration": _calibration(model, episodes),
        "rollout_error": _rollout_error(forecaster, episodes),
        "trajectories": _trajectories(model, forecaster, max(episodes, key=lambda episode: len(episode.action)), options),
        "step_responses": _step_responses(model, responses, options),
        "gains": _gains(model, responses, options),
    } | ({"reward": _reward(model, steps)} if (steps := Transitions.join(*episodes)).reward.isfinite().all() else {})


def shown_columns(model: ModelBased, options: ViewOptions, columns: Tensor) -> tuple[dict[int, str], str]:
    """The names of those of these columns that get a panel, and a line on those that do not."""
    layout, moves = model.policy.layout, model.world_model.target_scaler.varies[:-1]
    names = (
        list(map(layout.name, range(layout.size)))
        if layout.is_dict and not options.feature_names
        else options.names(layout.size)
    )
    ranked = sorted(columns.nonzero().flatten().tolist() or [0], key=lambda column: not moves[column])
    left_out = ", ".join(name for column, name in enumerate(names) if column not in ranked[:MAX_PANELS])
    return {column: names[column] for column in sorted(ranked[:MAX_PANELS])}, shorten(
        left_out and f"Not shown: {left_out}", 100
    )


def _reward(model: ModelBased, steps: Transitions) -> Figure:
    task, figure = model._task(), Figure((5.5, 4.5), layout="constrained")
    guess = judge(eagerly, task.frame(), task.world.outcomes(), task.rules, [steps.obs, steps.action, steps.next_obs])[0].cpu()
    axes, real, rule = figure.subplots(), steps.reward.cpu(), task.rules.reward_fn
    axes.plot(real.aminmax(), real.aminmax(), "k:", label="perfect")
    axes.plot(real, guess, ".", alpha=0.3, label=f"steps (RMS error {(guess - real).square().mean().sqrt():.3g})")
    axes.set(title="The reward on fresh steps", xlabel="Real reward", ylabel=f"From {rule.name}" if rule else "Learned reward")
    axes.legend()
    return figure


def _episode(model: ModelBased, obs: Tensor, actions: np.ndarray, rewards: np.ndarray) -> Transitions:
    """From (steps + 1, size) observations, and the actions and rewards in the environment's units."""
    steps = Transitions(
        obs[:-1], model.policy.to_vectors(actions), obs.new_tensor(rewards), obs[1:], obs.new_zeros(len(actions))
    )
    return model.policy.window.fill(steps, th.arange(len(actions), device=obs.device))


def play(model: ModelBased) -> Transitions:
    assert model.env is not None
    steps, rewards, normalizer = [], [], model.get_vec_normalize_env()
    for step in playing.play(model.env, playing.acting(model, deterministic=False), max_steps=MAX_EPISODE_STEPS):
        steps.append(step)
        rewards.append(step.reward if normalizer is None else normalizer.get_original_reward())
    seen = concatenate([steps[0].obs, *(step.next_obs for step in steps)])
    obs = model.policy.layout.flatten(ObservationStatistics(normalizer).unnormalize(seen), model.device)
    return _episode(model, obs, np.concatenate([step.action for step in steps]), np.concatenate(rewards))


def _logged(model: ModelBased, source: DemonstrationsLike) -> list[Transitions]:
    data = load_demonstrations(
        source, model.env or SpacesOnly(model.observation_space, model.action_space), exact_actions=True
    )
    if data.actions is None or not data.has_outcome.any():
        raise ValueError(f"{describe(source)}: it has no actions, or no observations that follow them.")
    obs, next_obs = (model.policy.layout.flatten(seen, model.device) for seen in (data.observations, data.next_observations))
    rewards = np.full(len(obs), np.nan) if data.rewards is None else data.rewards
    spans = zip([0, *data.ends], data.ends - ~data.has_outcome[data.ends - 1], strict=False)
    return [
        _episode(model, th.cat([obs[first, None], next_obs[first:end]]), data.actions[first:end], rewards[first:end])
        for first, end in spans
        if end > first
    ]


def _particles(forecaster: Forecaster, stretch: Transitions, n: int) -> Tensor:
    """(steps, n, size) observations from its first state, under its real actions and exogenous columns."""
    world, size = forecaster.world, forecaster.world.window.obs_size
    known = th.where(world.is_exogenous, stretch.next_obs[:, None, :size], th.nan)
    return forecaster.particles(stretch.obs[0].expand(n, -1), stretch.action[:, None].expand(-1, n, -1), known)[1:, :, :size]


def _calibration(model: ModelBased, episodes: list[Transitions]) -> Figure:
    world = model.world_model
    predicted, errors = world.assess(Transitions.join(*episodes))
    z_scores = (errors[:, :-1] / predicted.total_std)[:, world.units().change_std > 0].flatten().cpu()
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
    # The first states count too, or a column that only moves as an episode starts would have no scale.
    scale = (
        th.cat([starts[:, :1], real], 1).flatten(0, 1).std(0, correction=0).maximum(forecaster.frame.units.inputs.std[:size])
    )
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


def mark_limits(axes: Axes, model: ModelBased, column: int) -> None:
    values = [bound.value for bound in parse_bounds(model.observation_limits, model.policy.layout) if bound.column == column]
    if lines := [axes.axhline(value, color="C3", label="limit") for value in values]:
        axes.legend(handles=lines[:1])


def _trajectories(model: ModelBased, forecaster: Forecaster, episode: Transitions, options: ViewOptions) -> Figure:
    episode, bands = episode.take(slice(4 * HORIZON)), []
    for first in range(0, len(episode.action), HORIZON):
        particles = _particles(forecaster, episode.take(slice(first, first + HORIZON)), N_PARTICLES).cpu().numpy()
        bands.append((first + 1 + np.arange(len(particles)), np.quantile(particles, [0.025, 0.5, 0.975], axis=1)))
    names, note = shown_columns(model, options, th.ones_like(model.world_model.is_exogenous))
    real = th.cat([episode.obs[:1], episode.next_obs]).cpu()
    figure, all_axes = panels(len(names))
    for axes, (dim, name) in zip(all_axes, names.items(), strict=True):
        axes.plot(real[:, dim], "k")
        for steps, (low, median, high) in bands:
            axes.plot(steps, median[:, dim], "C1--")
            axes.fill_between(steps, low[:, dim], high[:, dim], color="C1", alpha=0.25, linewidth=0)
        mark_limits(axes, model, dim)
        axes.set_title(name, parse_math=False)
        axes.set_xlabel("Step")
    figure.suptitle(f"Real (black) and the particles' 95% band (orange),\nrestarted every {HORIZON} steps")
    figure.supxlabel(note, parse_math=False, fontsize="small")
    return figure


def _gains(model: ModelBased, responses: Tensor, options: ViewOptions) -> Figure:
    names, note = shown_columns(model, options, ~model.world_model.is_exogenous)
    dead_times, settling = accuracy.timing(responses)
    rows = [
        [name, index, f"{responses[index, -1, column]:.3g}", int(dead_times[index, column]), int(settling[index, column])]
        for column, name in names.items()
        for index in range(min(len(responses), MAX_PANELS))
    ]
    figure = Figure((8, 1 + 0.25 * len(rows)), layout="constrained")
    labels = ["Observation", "Action", f"Gain at step {accuracy.RESPONSE_LENGTH}", "Dead time", "Steps to settle"]
    table = figure.add_subplot(frame_on=False, xticks=[], yticks=[]).table(np.array(rows), colLabels=labels, bbox=Bbox.unit())
    for cell in table.get_celld().values():
        cell.set_text_props(parse_math=False)
    figure.supxlabel(note, parse_math=False, fontsize="small")
    return figure


def _step_responses(model: ModelBased, responses: Tensor, options: ViewOptions) -> Figure:
    shown, note = shown_columns(model, options, ~model.world_model.is_exogenous)
    is_box = isinstance(model.policy.actions, Levels)
    figure, all_axes = panels(len(shown))
    for dim, axes in zip(shown, all_axes, strict=True):
        for index, response in enumerate(responses):
            axes.plot(response[:, dim], ".-", markersize=3, label=f"{'action' if is_box else 'choice'} {index}")
        axes.axhline(0, color="k", linewidth=0.5)
        axes.set_title(shown[dim], parse_math=False)
        axes.set_xlabel("Steps since the move")
    all_axes[0].legend()
    figure.supxlabel(note, parse_math=False, fontsize="small")
    figure.suptitle("The model's response to a lasting move" + (",\nper unit of the action" if is_box else ""))
    return figure
