"""What ``sb3-ext inspect`` shows of ProgressiveDQN: how each column does on this environment, and its lateral scales."""

from functools import partial
from types import SimpleNamespace

import torch as th
from matplotlib.figure import Figure
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext.common.tables import print_table
from sb3_ext.pnn.pnn import ProgressiveDQN
from sb3_ext.viewing import ViewOptions, play_stateless, value_figure


@th.no_grad()
def figures(model: ProgressiveDQN, options: ViewOptions) -> dict[str, Figure]:
    assert model.env is not None
    rows = []
    for task, column in enumerate(model.policy.q_net.columns):
        mean, _ = evaluate_policy(SimpleNamespace(predict=partial(model.predict, task=task)), model.env, options.n_episodes)
        scales = (" ".join(f"{scale:.2f}" for scale in adapter.scales.flatten().tolist()) for adapter in column.adapters)
        rows.append([str(task), f"{mean:.4g}", " / ".join(scales)])
    print_table(["Column", "Mean return here", "Scales of the earlier columns, by layer"], rows)
    episodes = [play_stateless(model) for _ in range(min(options.n_episodes, 6))]
    return {"values": value_figure([(model.q_net(obs).amax(1).cpu(), rewards) for obs, rewards in episodes], model.gamma)}
