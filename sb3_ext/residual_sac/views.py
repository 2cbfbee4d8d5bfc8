"""What ``sb3-ext inspect`` shows of ResidualSAC: where its actions leave the base controller's."""

import numpy as np
import torch as th
from matplotlib.figure import Figure

from sb3_ext.common.spaces import length, map_parts, take
from sb3_ext.residual_sac.residual_sac import ResidualSAC
from sb3_ext.residual_sac.stateful import StatefulController
from sb3_ext.viewing import MAX_PANELS, ViewOptions, panels, play_stateless


@th.no_grad()
def figures(model: ResidualSAC, options: ViewOptions) -> dict[str, Figure]:
    obs, actor = play_stateless(model)[0], model.policy.actor
    if isinstance(actor.base, StatefulController):
        raw, bank = actor.statistics.unnormalize(map_parts(lambda part: part.cpu().numpy(), obs)), actor.base.bank(1)
        base = actor.scaled(np.stack([bank.ask(0, take(raw, step)) for step in range(length(raw))]))
    else:
        base = actor.base_action(obs)
    base, whole = base.cpu(), model.policy.act_on(obs, base, deterministic=True).reshape(base.shape)
    figure, all_axes = panels(min(base.shape[1], MAX_PANELS), 2)
    for index, axes in enumerate(all_axes):
        axes.plot(base[:, index], "k--", label="Base controller")
        axes.plot(whole[:, index], label="With the correction")
        axes.set(title=f"Action {index}, scaled", xlabel="Step", ylim=(-1.05, 1.05))
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return {"corrections": figure}
