"""What ``sb3-ext inspect`` shows of Feudal: its goals, and whether the worker needs them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from matplotlib.figure import Figure
from torch import Tensor

from sb3_ext.common.tables import print_table
from sb3_ext.feudal import losses
from sb3_ext.feudal.feudal import Feudal
from sb3_ext.feudal.policies import FeudalPolicy, FeudalState
from sb3_ext.onpolicy.stateful_policy import State, Step
from sb3_ext.viewing import ViewOptions, panels, play_episode

Episode = dict[str, Tensor]


def figures(model: Feudal, options: ViewOptions) -> dict[str, Figure]:
    episodes = play_with_goals(model, options.n_episodes)
    rows = [(name, f"{np.mean([e['reward'].sum() for e in played]):.3g}") for name, played in episodes.items()]
    print_table(("The worker's goals", "Mean return"), rows)
    own = episodes["the manager's"]
    directions, goals = (th.cat(parts) for parts in zip(*(_outcomes(episode, model.horizon) for episode in own), strict=True))
    cosine, chance = losses.cosine(directions, goals).mean(), losses.shuffled_cosine(directions, goals)
    print(f"Cosine between a goal and the direction then taken: {cosine:.3f}; with the goals shuffled: {chance:.3f}")
    return {"goals": _goals(own[:4])}


def play_with_goals(model: Feudal, n_episodes: int) -> dict[str, list[Episode]]:
    """Episodes in which the worker gets the manager's goals, those of some other episode, and zeros."""
    assert model.env is not None
    policy, env = model.policy, model.env
    own = [play_episode(policy, env) for _ in range(n_episodes)]
    return {
        "the manager's": own,
        "another episode's": [play_episode(policy, env, _following(policy, episode["goal"])) for episode in own],
        "zeros": [play_episode(policy, env, _following(policy, th.zeros(1, policy.goal_dim))) for _ in own],
    }


def _following(policy: FeudalPolicy, goals: Tensor) -> Callable[..., Step]:
    def decide(obs: Any, state: State, deterministic: bool) -> Step:
        step = FeudalState(*state).age.clamp(max=len(goals) - 1)
        return policy.step(obs, state, deterministic, goals.to(policy.device)[step])

    return decide


def _outcomes(episode: Episode, horizon: int) -> tuple[Tensor, Tensor]:
    latents = episode["latent"]
    later = latents[(th.arange(len(latents)) + horizon).clamp(max=len(latents) - 1)]
    return (later - latents)[:-1], episode["goal"][:-1]


def _goals(episodes: list[Episode]) -> Figure:
    figure, all_axes = panels(len(episodes), 2)
    limit = max(episode["goal"].abs().max().item() for episode in episodes)
    for index, (axes, episode) in enumerate(zip(all_axes, episodes, strict=True)):
        image = axes.imshow(
            episode["goal"].T.numpy(), "RdBu_r", aspect="auto", interpolation="nearest", vmin=-limit, vmax=limit
        )
        axes.set(title=f"Episode {index}: return {episode['reward'].sum():.3g}", xlabel="Step", ylabel="Component of the goal")
    figure.colorbar(image, ax=all_axes, shrink=0.8)
    return figure
