"""What ``sb3-ext inspect`` shows of UNREAL: its values along an episode, and the change that it expects in the image."""

import torch as th
from matplotlib.figure import Figure

from sb3_ext.unreal.unreal import UNREAL
from sb3_ext.viewing import ViewOptions, panels, play_episode, value_figure


@th.no_grad()
def figures(model: UNREAL, options: ViewOptions) -> dict[str, Figure]:
    assert model.env is not None
    episodes = [play_episode(model.policy, model.env) for _ in range(min(options.n_episodes, 6))]
    drawn = {"values": value_figure([(episode["value"], episode["reward"]) for episode in episodes], model.gamma)}
    if model.policy.pixel_head is not None:
        summaries = th.cat([episode["summary"] for episode in episodes]).to(model.device)
        maps = model.policy.pixel_head(summaries).mean(0).cpu().numpy()
        figure, all_axes = panels(len(maps), 4, (2.2, 2.2))
        for action, axes in enumerate(all_axes):
            image = axes.imshow(maps[action], vmin=maps.min(), vmax=maps.max())
            axes.set(title=f"Action {action}", xticks=[], yticks=[])
        figure.colorbar(image, ax=all_axes, label="Mean Q of pixel control")
        drawn["pixel_control"] = figure
    return drawn
