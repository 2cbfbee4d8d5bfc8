"""What ``sb3-ext inspect`` shows of Rainbow: the return that it expects along an episode, beside the one that it got."""

import torch as th
from matplotlib.figure import Figure

from sb3_ext.common.losses import at_greedy_action
from sb3_ext.rainbow.rainbow import Rainbow
from sb3_ext.viewing import ViewOptions, panels, play_stateless, value_figure


@th.no_grad()
def figures(model: Rainbow, options: ViewOptions) -> dict[str, Figure]:
    episodes = [play_stateless(model) for _ in range(min(options.n_episodes, 6))]
    drawn = {"values": value_figure([(model.q_net(obs).amax(1).cpu(), rewards) for obs, rewards in episodes], model.gamma)}
    if model.n_atoms > 1:
        network, (obs, _) = model.policy.q_net, episodes[0]
        logits = at_greedy_action(network.outputs(obs, with_noise=False), network(obs))
        drawn["distribution"], [axes] = panels(1, size=(8, 3.5))
        image = axes.pcolormesh(
            range(len(logits)), network.atoms.cpu().numpy(), logits.softmax(1).T.cpu().numpy(), cmap="Blues"
        )
        axes.set(title="The predicted distribution of the return", xlabel="Step", ylabel="Discounted return")
        drawn["distribution"].colorbar(image, label="Probability")
    return drawn
