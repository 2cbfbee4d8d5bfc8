"""What ``sb3-ext inspect`` shows of MetricRL: its rules, when each applies, and what their states look like."""

import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium.envs.classic_control import Continuous_MountainCarEnv, PendulumEnv
from matplotlib import colormaps
from matplotlib.figure import Figure
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.common.playing import acting, play
from sb3_ext.common.tables import print_table
from sb3_ext.metricrl.metricrl import MetricRL
from sb3_ext.metricrl.policies import MetricPolicy
from sb3_ext.metricrl.rules import Explanation
from sb3_ext.viewing import MAX_EPISODE_STEPS, ViewOptions, panels

# The smaller numbers of rules that are tried, and how often each is fitted over.
SIZES, N_FITS = (3, 4, 6, 8, 12, 16, 24, 32), 5


class _Pictures:
    """A frame for each prototype: of the state itself if the task can be put into it, else of the nearest one played."""

    def __init__(self, env: VecEnv, prototypes: np.ndarray) -> None:
        self.env, self.closeness = env, np.full(len(prototypes), -1.0)
        self.frames: dict[int, Any] = {}
        self.can_render = env.render_mode == "rgb_array"
        task = env.get_attr("unwrapped")[0]
        self.are_exact = (
            type(task) in (PendulumEnv, Continuous_MountainCarEnv) and env.observation_space == task.observation_space
        )
        if self.are_exact:
            env.reset()
            for expert, obs in enumerate(prototypes):
                task.state = np.array([np.arctan2(obs[1], obs[0]), obs[2]]) if type(task) is PendulumEnv else obs
                self._take([expert])

    def offer(self, closeness: np.ndarray) -> None:
        if not self.are_exact:
            self._take(np.flatnonzero(closeness > self.closeness).tolist())
            self.closeness = np.maximum(self.closeness, closeness)

    def _take(self, experts: list[int]) -> None:
        if experts and self.can_render:
            try:
                self.frames |= dict.fromkeys(experts, self.env.render())
            except Exception as error:
                # Each renderer has errors of its own, such as MuJoCo's on a machine without a display.
                print(f"No pictures of the prototypes, because the environment failed to render: {error}")
                self.can_render = False


def figures(model: MetricRL, options: ViewOptions) -> dict[str, Figure]:
    assert model.env is not None
    if model._n_updates == 0:
        raise ValueError("This agent has never been updated, so it has no rules yet.")
    names = options.names(model.policy.centres.shape[1])
    pictures = _Pictures(model.env, model.policy.centres.cpu().numpy())
    episodes = [model.explain(_play(model, pictures)) for _ in range(options.n_episodes)]
    _print_rules(model, episodes, names)
    model.export(options.out / "rules.json", options.feature_names)
    print(options.out / "rules.json")
    drawn = {"activations": _activations(episodes[0])}
    if model._course is not None and model._course.lessons is not None:
        drawn["fewer_rules"] = _fewer_rules(model, model._course.lessons, options.n_episodes)
    return drawn | (
        {"prototypes": _prototypes(pictures, episodes[0].prototypes, _applied(model), names)} if pictures.frames else {}
    )


def _play(model: MetricRL, pictures: _Pictures) -> np.ndarray:
    def act(obs: np.ndarray, episode_start: np.ndarray) -> np.ndarray:
        policy = model.policy
        pictures.offer(policy.closeness(policy.raw(policy.obs_to_tensor(obs)[0]))[0].cpu().numpy())  # type: ignore[arg-type]
        return model.predict(obs, deterministic=True)[0]

    return np.concatenate([step.obs for step in play(pictures.env, act, max_steps=MAX_EPISODE_STEPS)])


def _numbers(values: Iterable[Any]) -> list[str]:
    return [f"{value:.3g}" for value in values]


def _applied(model: MetricRL) -> np.ndarray:
    """What the environment gets in each prototype: the blend of all experts, within the bounds."""
    space: Any = model.action_space
    return model.policy.mean(model.policy.centres).detach().cpu().numpy().clip(space.low.ravel(), space.high.ravel())


def _print_rules(model: MetricRL, episodes: list[Explanation], names: list[str]) -> None:
    rules, usage = episodes[0], np.concatenate([episode.shares for episode in episodes]).mean(0)
    order, applied, n_actions = np.argsort(-usage), _applied(model), len(rules.default_action)
    reach = model.policy.distance_scale.cpu().numpy() / np.sqrt(model.temperature)
    print("Near these states (an expert's pull falls to 1/e at one reach):")
    print_table(["Expert", *names], [*([str(k), *_numbers(rules.prototypes[k])] for k in order), ["reach", *_numbers(reach)]])
    print("the policy does this (the blend of the experts' aims, clipped to the bounds):")
    header = [f"{verb} {index}" if n_actions > 1 else verb for verb in ("Does", "Aims at") for index in range(n_actions)]
    rows = [[str(k), f"{usage[k]:.0%}", *_numbers([model.policy.weights[k], *applied[k], *rules.actions[k]])] for k in order]
    rows.append(["default", f"{1 - usage.sum():.0%}", "1", *_numbers(rules.default_action) * 2])
    print_table(["Expert", "Share", "Weight", *header], rows)


def _fewer_rules(model: MetricRL, lessons: np.ndarray, n_episodes: int) -> Figure:
    """Fits fewer rules to what the teacher has said, and plays each set from the same starts."""
    own, env, returns = model.policy, model.env, {}
    assert env is not None
    for size in (*(size for size in SIZES if size < model.n_experts), model.n_experts):
        policy = own
        if size < model.n_experts:
            settings: dict[str, Any] = own._get_constructor_parameters() | {"n_experts": size}
            policy = MetricPolicy(**settings).to(own.device)
            policy.obs_mean, policy.obs_std, policy.distance_scale[:] = own.obs_mean, own.obs_std, own.distance_scale
            policy.scatter(own.centres)
            for _ in range(N_FITS):
                model._fit(policy, lessons)
        env.seed(model.seed or 0)
        episodes = (play(env, acting(policy), max_steps=MAX_EPISODE_STEPS) for _ in range(n_episodes))
        returns[size] = [sum(step.reward.item() for step in episode) for episode in episodes]
    print_table(["Rules", "Mean return"], [[str(size), f"{np.mean(each):.5g}"] for size, each in returns.items()])
    figure = Figure((7, 4), layout="constrained")
    axes, table = figure.subplots(), np.array(list(returns.values()))
    axes.plot(np.repeat(list(returns), n_episodes), table.ravel(), ".", color="0.7", label="Each episode")
    axes.plot(list(returns), table.mean(1), "o-", label="Mean")
    axes.set(title="Fewer rules, fitted to the same lessons", xlabel="Rules", ylabel="Return", xticks=list(returns))
    axes.legend()
    return figure


def _activations(episode: Explanation) -> Figure:
    figure = Figure((9, 5), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    n_experts, steps = len(episode.actions), np.arange(len(episode.mean))
    colours = [*colormaps["tab10" if n_experts <= 10 else "tab20"](np.arange(n_experts) % 20), "0.9"]
    above.stackplot(
        steps, *episode.shares.T, episode.default_share, labels=[*map(str, range(n_experts)), "default"], colors=colours
    )
    above.set(title="Each expert's share along an episode", ylabel="Share", ylim=(0, 1))
    below.plot(steps, episode.mean)
    below.set(xlabel="Step", ylabel="Mean action")
    figure.legend(loc="outside right upper", title="Expert", ncols=1 + n_experts // 20)
    return figure


def _prototypes(pictures: _Pictures, states: np.ndarray, actions: np.ndarray, names: list[str]) -> Figure:
    figure, all_axes = panels(len(actions), 5, (2.2, 2 + 0.08 * len(names)))
    for expert, axes in enumerate(all_axes):
        axes.imshow(pictures.frames[expert])
        match = "" if pictures.are_exact else f"\ncloseness {pictures.closeness[expert]:.2f}"
        axes.set(xticks=[], yticks=[])
        values = ", ".join(f"{name}={value:.2g}" for name, value in zip(names, states[expert], strict=True))
        axes.set_xlabel(textwrap.fill(values, 36), fontsize="x-small", parse_math=False)
        axes.set_title(f"{expert}: does {' '.join(_numbers(actions[expert]))}{match}", fontsize="small")
    figure.suptitle("The prototypes" if pictures.are_exact else "The played states that came nearest to each prototype")
    return figure
