"""What ``sb3-ext inspect`` shows of an imitator: the expert beside the agent."""

import numpy as np
from gymnasium import spaces
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ext.common.pipeline import ObservationPipeline
from sb3_ext.common.spaces import parts
from sb3_ext.demonstrations import Demonstrations, record_demonstrations
from sb3_ext.gail.imitating import Adversarial, Imitating
from sb3_ext.viewing import MAX_EPISODE_STEPS, MAX_PANELS, ViewOptions, panels


def figures(model: Imitating, options: ViewOptions) -> dict[str, Figure]:
    assert model.env is not None
    if model.demonstrations is None:
        raise ValueError("This agent was given its demonstrations as arrays. Name a file of them with --demonstrations.")
    sides = {
        "expert": model._expert_data(),
        "agent": record_demonstrations(model, model.env, options.n_episodes, False, MAX_EPISODE_STEPS),
    }
    states = {"states": _states(sides, ObservationPipeline(model.env).source.observation_space, options)}
    if not isinstance(model, Adversarial):
        return states
    scores, [axes] = panels(1, size=(8, 3.5))
    _histograms(axes, {name: model.discriminator.score(s.observations, s.actions).cpu().numpy() for name, s in sides.items()})
    axes.set(title="The discriminator's scores", xlabel="Logit (above 0: taken for the expert)", ylabel="Density")
    axes.legend()
    return {"scores": scores} | states


def _histograms(axes: Axes, sides: dict[str, np.ndarray]) -> None:
    bins = np.histogram_bin_edges(np.concatenate(list(sides.values())).astype(float), 40)
    for name, values in sides.items():
        axes.hist(values, bins.tolist(), density=True, alpha=0.5, label=name)


def _states(sides: dict[str, Demonstrations], space: spaces.Space, options: ViewOptions) -> Figure:
    """Each number's distribution; for a picture, its brightness."""

    def columns(side: Demonstrations) -> np.ndarray:
        flat = {key: part.reshape(len(side), -1) for key, part in parts(side.observations).items()}
        return np.hstack([p.mean(1, keepdims=True) if is_image_space(parts(space)[key]) else p for key, p in flat.items()])

    values = {name: columns(side) for name, side in sides.items()}
    names = options.names(values["expert"].shape[1])[:MAX_PANELS]
    figure, all_axes = panels(len(names))
    for index, (axes, title) in enumerate(zip(all_axes, names, strict=True)):
        _histograms(axes, {name: side[:, index] for name, side in values.items()})
        axes.set_title(title, parse_math=False)
        axes.set_yscale("log")
    all_axes[0].legend()
    figure.suptitle("Density of the visited states")
    return figure
