"""What ``sb3-ext inspect`` shows of MPC: its model, and a plan."""

import numpy as np
import torch as th
from matplotlib.figure import Figure

from sb3_ext.mpc.mpc import MPC
from sb3_ext.offpolicy.transitions import Transitions
from sb3_ext.plants import views
from sb3_ext.plants.planner import Situation
from sb3_ext.viewing import MAX_PANELS, ViewOptions, panels


@th.no_grad()
def figures(model: MPC, options: ViewOptions) -> dict[str, Figure]:
    episodes = views.episodes_to_judge(model, options)
    longest = max(episodes, key=lambda episode: len(episode.action))
    return views.model_figures(model, episodes, options) | {"plan": _plan(model, longest, options)}


def _plan(model: MPC, episode: Transitions, options: ViewOptions) -> Figure:
    """From the middle of an episode, whose exogenous columns are its known future."""
    planner, world, now = model._planner(), model.world_model, len(episode.action) // 2
    n, past = world.window.obs_size, episode.take(slice(max(now - planner.horizon // 2, 0), now + 1))
    later = (now + th.arange(planner.horizon)).clamp(max=len(episode.action) - 1)
    future = episode.next_obs[later, :n].where(world.is_exogenous, th.nan)
    plan = planner.plan(Situation(state := past.obs[-1:], 0 * state[:, :n], future), past.action[-1:])
    many = state.expand(views.N_PARTICLES, -1), plan[:, None].expand(-1, views.N_PARTICLES, -1), future[:, None]
    low, middle, high = np.quantile(model._forecaster(seed=0).particles(*many).cpu(), [0.025, 0.5, 0.975], axis=1)
    names, note = views.shown_columns(model, options, th.ones_like(world.is_exogenous))
    moves = planner.actions.to_env(th.cat([past.action[:-1], plan])).cpu().T[:MAX_PANELS]
    (figure, all_axes), before = panels(len(names) + len(moves)), len(past.action) - 1
    for axes, (column, name) in zip(all_axes, names.items(), strict=False):
        axes.plot(range(-before, 1), past.obs[:, column].cpu(), "k")
        axes.plot(middle[:, column], "C1--")
        axes.fill_between(range(len(low)), low[:, column], high[:, column], color="C1", alpha=0.25, linewidth=0)
        views.mark_limits(axes, model, column)
        axes.set_title(name, parse_math=False)
    for index, (axes, values) in enumerate(zip(all_axes[len(names) :], moves, strict=True)):
        axes.stairs(values[:before], range(-before, 1), baseline=None, color="k")
        axes.stairs(values[before:], baseline=None, color="C1", linewidth=1.5)
        axes.set_title(f"action {index}")
    figure.suptitle("A plan: the past (black), and the moves with their forecast's 95% band (orange)")
    figure.supxlabel(f"Steps from now. {note}", parse_math=False, fontsize="small")
    return figure
