"""What ``sb3-ext inspect`` shows of MBSAC and HMBSAC: how well the model predicts episodes that it has never seen."""

from typing import NamedTuple

import numpy as np
import torch as th
from matplotlib.figure import Figure
from torch import Tensor

from sb3_ext.common import playing
from sb3_ext.common.normalization import ObservationStatistics
from sb3_ext.common.spaces import SpacesOnly, concatenate, map_parts, parts
from sb3_ext.demonstrations.loading import DemonstrationsLike, describe, load_demonstrations
from sb3_ext.hmbsac.mbsac import MBSAC
from sb3_ext.hmbsac.model import losses
from sb3_ext.viewing import MAX_EPISODE_STEPS, MAX_PANELS, ViewOptions, panels

HORIZON = 25


class Episode(NamedTuple):
    """(steps + 1, size) observations in the environment's units, and (steps, dim(a)) actions in [-1, 1]."""

    obs: Tensor
    action: Tensor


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
    return {
        "calibration": _calibration(model, episodes),
        "rollout_error": _rollout_error(model, episodes),
        "trajectories": _trajectories(model, max(episodes, key=lambda episode: len(episode.action)), options),
    }


def play(model: MBSAC) -> Episode:
    assert model.env is not None
    steps = list(playing.play(model.env, playing.acting(model, deterministic=False), max_steps=MAX_EPISODE_STEPS))
    seen = concatenate([steps[0].obs, *(step.next_obs for step in steps)])
    obs = model.policy.layout.flatten(ObservationStatistics(model.get_vec_normalize_env()).unnormalize(seen), model.device)
    actions = np.array([model.policy.scale_action(step.action).ravel() for step in steps])
    return Episode(obs, th.as_tensor(actions, dtype=th.float32, device=model.device))


def replay(model: MBSAC, starts: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """The model's own course from (n, size) starts under (steps, n, dim(a)) actions, and its accumulated deviation."""
    states, variances = [starts], [th.zeros_like(starts)]
    for action in actions:
        prediction = model.world_model.predict(states[-1], action)
        states.append((states[-1] + prediction.mean[:, :-1]).clamp(*model.policy.layout.bounds(model.device)))
        variances.append(variances[-1] + prediction.total_std[:, :-1].square())
    return th.stack(states), th.stack(variances).sqrt()


def _calibration(model: MBSAC, episodes: list[Episode]) -> Figure:
    obs, next_obs, action = (
        th.cat(parts) for parts in zip(*((e.obs[:-1], e.obs[1:], e.action) for e in episodes), strict=True)
    )
    prediction = model.world_model.predict(obs, action)
    z_scores = ((next_obs - obs - prediction.mean[:, :-1]) / prediction.total_std[:, :-1]).flatten().cpu()
    temperature, levels = float(model.world_model.temperature), th.linspace(0, 1, 21)
    figure = Figure((5.5, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], "k:", label="perfect")
    for label, scores in ((f"temperature {temperature:.2f}", z_scores), ("no temperature", z_scores * temperature)):
        axes.plot(
            levels, losses.coverage(scores, levels), ".-", label=f"{label} (score {losses.calibration_score(scores):.3f})"
        )
    axes.set(
        title="Calibration on fresh episodes", xlabel="Probability of the central interval", ylabel="Share of outcomes inside"
    )
    axes.legend()
    return figure


def _rollout_error(model: MBSAC, episodes: list[Episode]) -> Figure:
    horizon = min(HORIZON, max(len(episode.action) for episode in episodes))
    long_enough = [episode for episode in episodes if len(episode.action) >= horizon]
    real = th.cat([episode.obs.unfold(0, horizon + 1, 1) for episode in long_enough]).permute(2, 0, 1)
    actions = th.cat([episode.action.unfold(0, horizon, 1) for episode in long_enough]).permute(2, 0, 1)
    imagined, deviation = replay(model, real[0], actions)
    scale = real.flatten(0, 1).std(0).clamp(min=1e-6)
    figure = Figure((5.5, 4.5), layout="constrained")
    axes = figure.subplots()
    curves = {"model's error": imagined - real, "its own estimate": deviation, "assuming no change": real[0] - real}
    for label, error in curves.items():
        axes.semilogy(range(1, horizon + 1), (error[1:] / scale).square().mean((1, 2)).sqrt().cpu(), ".-", label=label)
    axes.set(title="Error under the real actions", xlabel="Rollout length", ylabel="RMS error / deviation of the state")
    axes.legend()
    return figure


def _trajectories(model: MBSAC, episode: Episode, options: ViewOptions) -> Figure:
    n_steps, policy = min(4 * HORIZON, len(episode.action)), model.policy
    actions = policy.unscale_action(episode.action[:n_steps].cpu().numpy().reshape(n_steps, *policy.action_space.shape))
    bands = []
    for first in range(0, n_steps, HORIZON):
        start = map_parts(lambda part: part[0].cpu().numpy(), policy.layout.unflatten(episode.obs[first, None]))
        particles = model.simulate(start, actions[first : first + HORIZON]).observations
        flat = np.concatenate([part.reshape(*part.shape[:2], -1) for part in parts(particles).values()], axis=2)
        bands.append((first + 1 + np.arange(flat.shape[1]), np.quantile(flat, [0.025, 0.5, 0.975], axis=0)))
    names = options.names(episode.obs.shape[1])[:MAX_PANELS]
    figure, all_axes = panels(len(names))
    for dim, (axes, name) in enumerate(zip(all_axes, names, strict=True)):
        axes.plot(episode.obs[: n_steps + 1, dim].cpu(), "k")
        for steps, (low, median, high) in bands:
            axes.plot(steps, median[:, dim], "C1--")
            axes.fill_between(steps, low[:, dim], high[:, dim], color="C1", alpha=0.25, linewidth=0)
        axes.set_title(name, parse_math=False)
        axes.set_xlabel("Step")
    figure.suptitle(f"Real (black) and the 95% band of the particles (orange), restarted every {HORIZON} steps")
    return figure


def _logged(model: MBSAC, source: DemonstrationsLike) -> list[Episode]:
    data = load_demonstrations(
        source, model.env or SpacesOnly(model.observation_space, model.action_space), exact_actions=True
    )
    if data.actions is None or not data.has_outcome.any():
        raise ValueError(f"{describe(source)}: it has no actions, or no observations that follow them.")
    obs, next_obs = (model.policy.layout.flatten(seen, model.device) for seen in (data.observations, data.next_observations))
    actions = th.as_tensor(model.policy.scale_action(data.actions), dtype=th.float32, device=model.device).reshape(
        len(obs), -1
    )
    spans = zip([0, *data.ends], data.ends - ~data.has_outcome[data.ends - 1], strict=False)
    return [
        Episode(th.cat([obs[first, None], next_obs[first:end]]), actions[first:end]) for first, end in spans if end > first
    ]
