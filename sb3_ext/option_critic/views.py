"""What ``sb3-ext inspect`` shows of the option agents: which option runs when, and what each one does."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from sb3_ext.common.tables import print_table
from sb3_ext.envs.four_rooms import CELLS, MOVES, WALLS, FourRoomsEnv
from sb3_ext.onpolicy.stateful_policy import Step
from sb3_ext.option_critic import losses
from sb3_ext.option_critic.option_critic import OptionCritic
from sb3_ext.option_critic.option_ppo import OptionPPO
from sb3_ext.option_critic.policies import OptionPolicy
from sb3_ext.option_critic.usage import OptionUsage
from sb3_ext.viewing import MAX_PANELS, ViewOptions, panels, play_episode

MIN_SHARE = 0.1
# An option that is lost on its own runs to the time limit every time.
MAX_EPISODES_ALONE = 5


@th.no_grad()
def figures(model: OptionCritic | OptionPPO, options: ViewOptions) -> dict[str, Figure]:
    assert model.env is not None
    episodes = [play_episode(model.policy, model.env) for _ in range(options.n_episodes)]
    usage = OptionUsage(model.n_options)
    for episode in episodes:
        usage.add(episode)
    rows = [["all", "100%", f"{usage.figures()['options/duration']:.1f}", *_outcome(episodes)]]
    for option in range(model.n_options):
        alone = [play_episode(model.policy, model.env, holding(model.policy, option)) for _ in episodes[:MAX_EPISODES_ALONE]]
        rows.append([str(option), f"{usage.shares[option]:.0%}", f"{usage.durations[option]:.1f}", *_outcome(alone)])
    print_table(("Option", "Share of steps", "Mean duration", "Return alone", "Episode length alone"), rows)

    drawn = {"options": _timeline(episodes[:MAX_PANELS], model.n_options)}
    if (
        isinstance(task := model.env.get_attr("unwrapped")[0], FourRoomsEnv)
        and model.observation_space == task.observation_space
    ):
        drawn["four_rooms"] = _four_rooms(model.policy, task.goal, np.flatnonzero(usage.shares >= MIN_SHARE).tolist())
    return drawn


def holding(policy: OptionPolicy, option: int) -> Callable[..., Step]:
    """Acts with one option, which never stops."""
    running, hazard = policy.initial_state(1)
    return lambda obs, _, deterministic: policy.step(obs, (running + option + 1, hazard - math.inf), deterministic)


def _outcome(episodes: list[dict[str, th.Tensor]]) -> list[str]:
    returns, lengths = zip(*((episode["reward"].sum().item(), len(episode["reward"])) for episode in episodes), strict=True)
    return [f"{np.mean(returns):.4g}", f"{np.mean(lengths):.1f}"]


def _timeline(episodes: list[dict[str, th.Tensor]], n_options: int) -> Figure:
    figure, [axes] = panels(1, size=(9, 1 + 0.35 * len(episodes)))
    for option in range(n_options):
        for row, episode in enumerate(episodes):
            steps = [(step, 1) for step in np.flatnonzero(episode["option"] == option).tolist()]
            axes.broken_barh(steps, (row - 0.4, 0.8), color=f"C{option}", label=None if row else f"option {option}")
    for row, episode in enumerate(episodes):
        axes.vlines(np.flatnonzero(episode["stopped"]), row - 0.4, row - 0.15, "k", linewidth=0.8)
    axes.set(title="The running option (ticks: terminations)", xlabel="Step", ylabel="Episode", yticks=range(len(episodes)))
    figure.legend(loc="outside right upper")
    return figure


def four_rooms_actions(policy: OptionPolicy, used: list[int]) -> tuple[th.Tensor, float]:
    """Each option's greedy action in each cell, and the share of the cells in which two of the ``used`` options differ."""
    cells = th.arange(len(CELLS), device=policy.device)
    features = policy.features(cells)
    greedy = th.stack(
        [policy.option_distribution(features, th.full_like(cells, o)).mode() for o in range(policy.n_options)]
    ).cpu()
    return greedy, losses.mean_pairwise((greedy[used, None] != greedy[None, used]).movedim(2, 0).float()).item()


def _four_rooms(policy: OptionPolicy, goal: int, used: list[int]) -> Figure:
    cells = th.arange(len(CELLS), device=policy.device)
    rows, columns = np.transpose(CELLS)
    stop_probs = policy.stop_logits(policy.features(cells)).sigmoid().cpu()
    greedy, disagreement = four_rooms_actions(policy, used)
    print(f"Two of the options that run {MIN_SHARE:.0%} of the steps or more differ in {disagreement:.0%} of the cells.")
    n_shown, chosen = (
        min(policy.n_options, MAX_PANELS),
        policy.step(cells, policy.initial_state(len(cells)), True).record["option"].cpu().numpy(),
    )
    figure, [overview, *all_axes] = panels(1 + n_shown, 5, (2.7, 2.7))

    def shade(axes: Axes, title: str, values: Any, **colours: Any) -> AxesImage:
        shades = np.full(WALLS.shape, np.nan)
        shades[rows, columns] = values
        axes.plot(*CELLS[goal][::-1], "k*", markersize=15, markerfacecolor="w")
        axes.set(xticks=[], yticks=[], facecolor="0.35")
        axes.set_title(title)
        return axes.imshow(shades, **colours)

    shade(overview, "Where each is chosen", chosen % 10, cmap="tab10", vmin=0, vmax=10)
    for option, axes in enumerate(all_axes):
        image = shade(axes, f"Option {option}", stop_probs[:, option], cmap="Greys", vmin=0, vmax=2)
        down, right = np.array(MOVES)[greedy[option]].T
        axes.quiver(columns, rows, right, down, angles="xy", pivot="middle", scale=17, width=0.012, color=f"C{option}")
        axes.title.set_color(f"C{option}")
    figure.colorbar(image, ax=all_axes, label="Probability of stopping", shrink=0.8).ax.set_ylim(0, 1)
    return figure
