"""What ``sb3-ext inspect`` shows of MBSAC and HMBSAC: how well the model predicts episodes that it has never seen."""

from typing import NamedTuple

import numpy as np
import torch as th
from matplotlib.figure import Figure
from torch import Tensor

from sb3_ext.common import playing
from sb3_ext.common.normalization import ObservationStatistics
from sb3_ext.common.spaces import concatenate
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
    n_steps = min(4 * HORIZON, len(episode.action))
    actions = episode.action[:n_steps, None].split(HORIZON)
    pieces = [replay(model, episode.obs[i * HORIZON, None], piece) for i, piece in enumerate(actions)]
    names = options.names(episode.obs.shape[1])[:MAX_PANELS]
    figure, all_axes = panels(len(names))
    for dim, (axes, name) in enumerate(zip(all_axes, names, strict=True)):
        axes.plot(episode.obs[: n_steps + 1, dim].cpu(), "k")
        for i, (states, deviation) in enumerate(pieces):
            steps, mean, spread = i * HORIZON + np.arange(len(states)), states[:, 0, dim].cpu(), 2 * deviation[:, 0, dim].cpu()
            axes.plot(steps, mean, "C1--")
            axes.fill_between(steps, mean - spread, mean + spread, color="C1", alpha=0.25, linewidth=0)
        axes.set_title(name, parse_math=False)
        axes.set_xlabel("Step")
    figure.suptitle(f"Real (black) and imagined ± 2σ (orange), restarted from the real state every {HORIZON} steps")
    return figure
