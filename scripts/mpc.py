"""Measure MPC on five plants, from their logs, against linear MPC on the same logs or MPC on the true equations.

    python scripts/mpc.py --seed 34 column building neutralizer heater reactor
    python scripts/mpc.py --seed 34 ablations forecasts returns actor actor_offset figure pendulum cartpole speed

Each part prints one line of JSON. A plant's model is fitted once, and kept in the folder. The seed is that of the logs.
``tanks`` needs the cascaded tanks benchmark (Schoukens and Noël, nonlinearbenchmark.org) as cascaded_tanks.csv in the
working folder.
"""

import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import gymnasium as gym
import numpy as np
import onnxruntime
import pandas as pd
from gymnasium.spaces import Box
from linear_mpc import Arx, BuildingMPC, TrackingMPC
from plant_baselines import HeaterMPC, ReactorMPC, episodes, run_parts
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import MBSAC, MPC
from sb3_ext.demonstrations import Demonstrations
from sb3_ext.envs import building as house
from sb3_ext.envs import column as still
from sb3_ext.envs import neutralizer as tank
from sb3_ext.envs.heater import pi_logs as heater_logs
from sb3_ext.envs.logs import controller_logs
from sb3_ext.envs.reactor import LIMIT, ReactorPI
from sb3_ext.export import export_onnx
from sb3_ext.mpc import views
from sb3_ext.plants import planner as planner_module
from sb3_ext.viewing import ViewOptions

AHEAD, ORDERS = 25, (2, 4, 10, 16, 24)
REACTOR_COLUMNS = ["concentration", "temperature", "setpoint", "feed", "jacket"]


class Plant(NamedTuple):
    """:param causes: The exogenous columns that act on the plant, which the ARX model is told."""

    task: str
    logs: Callable[[int], pd.DataFrame]
    observations: list[str]
    actions: list[str]
    settings: dict[str, Any]
    n_episodes: int
    causes: list[str] = []  # noqa: RUF012

    def arx(self, table: pd.DataFrame, order: int) -> Arx:
        outputs = self.observations[: self.settings["exogenous"][0]]
        return Arx(table[outputs].to_numpy(), table[self.causes + self.actions].to_numpy(), order, table.get("batch"))

    def data(self, seed: int) -> Demonstrations:
        table = self.logs(seed)
        return Demonstrations.from_table(table, self.observations, self.actions, episode="batch" if "batch" in table else None)


def heater_reward(obs: Any, action: Any, next_obs: Any) -> Any:
    return -((next_obs[:, 0] - obs[:, 1]) ** 2)


def reactor_reward(obs: Any, action: Any, next_obs: Any) -> Any:
    return -1000 * (next_obs[:, 0] - obs[:, 2]) ** 2


PLANTS = {
    "column": Plant(
        "SB3Ext/Column-v0",
        lambda seed: still.pi_logs(seed=seed),
        still.OBSERVATIONS,
        still.ACTIONS,
        {"reward_fn": still.reward, "exogenous": [2, 3]},
        2,
    ),
    "building": Plant(
        "SB3Ext/Building-v0",
        lambda seed: house.pi_logs(seed=seed),
        house.OBSERVATIONS,
        house.ACTIONS,
        {"reward_fn": house.reward, "exogenous": [1, 2, 3, 4, 5, 6], "observation_limits": {0: house.COMFORT}},
        2,
        ["outdoor"],
    ),
    "neutralizer": Plant(
        "SB3Ext/Neutralizer-v0",
        lambda seed: tank.pi_logs(seed=seed),
        tank.OBSERVATIONS,
        tank.ACTIONS,
        {"reward_fn": tank.reward, "exogenous": [1]},
        3,
    ),
    "heater": Plant(
        "SB3Ext/Heater-v0",
        lambda seed: heater_logs(seed=seed),
        ["temperature", "setpoint"],
        ["power"],
        {"reward_fn": heater_reward, "exogenous": [1]},
        6,
    ),
    "reactor": Plant(
        "SB3Ext/Reactor-v0",
        lambda seed: controller_logs("SB3Ext/Reactor-v0", ReactorPI(), 3000, seed, 0.35, REACTOR_COLUMNS),
        REACTOR_COLUMNS[:4],
        ["jacket"],
        {"reward_fn": reactor_reward, "exogenous": [2, 3], "observation_limits": {1: (None, LIMIT)}},
        10,
        ["feed"],
    ),
}


class Planning:
    """A model's ``predict``, with its state and any known future."""

    def __init__(self, model: Any, future: Callable[[np.ndarray], np.ndarray] | None = None) -> None:
        self.model, self.future, self.seconds = model, future, list[float]()
        self.reset()

    def reset(self) -> None:
        self.state = None

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        given, start = {"future": self.future(obs)} if self.future else {}, time.process_time()
        action, self.state = self.model.predict(obs, self.state, self.state is None, deterministic=True, **given)
        self.seconds.append(time.process_time() - start)
        return action


def fitted(name: str, folder: Path, seed: int) -> MPC:
    plant, path = PLANTS[name], folder / f"{name}.zip"
    if not path.exists():
        MPC("MlpPolicy", plant.task, seed=seed, **plant.settings).learn_offline(plant.data(seed)).save(path)
    return MPC.load(path, **{"reward_fn": plant.settings["reward_fn"]})


def played(name: str, controller: Any) -> list[np.ndarray]:
    """(episodes, steps, ...) observations, actions and rewards."""
    return list(map(np.array, zip(*episodes(gym.make(PLANTS[name].task), controller, PLANTS[name].n_episodes), strict=True)))


def cost(name: str, controller: Any) -> float:
    return round(float(-played(name, controller)[2].mean()), 5)


def described(controller: Planning) -> dict[str, Any]:
    model = controller.model
    return {
        "history": model.policy.window[2:],
        "share": float(model.world_model.dynamics.share),
        "horizon": controller.state[3].shape[1],
        "ms": round(1000 * np.median(controller.seconds), 1),
    }


def tracking(name: str, seed: int, order: int, rest: Any, *tuning: Any) -> TrackingMPC:
    plant = PLANTS[name]
    space: Any = gym.make(plant.task).action_space
    return TrackingMPC(plant.arx(plant.logs(seed), order), (space.low, space.high), np.array(rest), *tuning)


def scripted(controller: Any, n_steps: int, change: tuple[float, float, float]) -> tuple[np.ndarray, np.ndarray]:
    """The last 100 observations and actions on the column, whose setpoints and feed change after 20 minutes."""
    env = gym.make(PLANTS["column"].task, script=lambda minute: np.array(change) * (minute >= 20), max_episode_steps=n_steps)
    [(obs, actions, _)] = episodes(env, controller, 1)
    return obs[-100:], actions[-100:]


def offset(controller: Any, change: tuple[float, float, float]) -> float:
    obs = scripted(controller, 420, change)[0]
    return round(float(abs((obs[:, :2] - obs[:, 2:]).mean(0)).max()), 4)


def travel(controller: Any) -> list[float]:
    return abs(np.diff(scripted(controller, 150, (0, 0, 0))[1], axis=0)).mean(0).astype(float).round(4).tolist()


def column(folder: Path, seed: int) -> dict[str, Any]:
    controllers = {
        "mpc": Planning(fitted("column", folder, seed)),
        "linear": tracking("column", seed, 24, still.FLOWS, 0.1, 0.03),
        "textbook_linear": tracking("column", seed, 10, still.FLOWS, 1.0, 0.1),
        "pi": still.ColumnPI(),
    }
    figures = {
        name: [cost("column", each), offset(each, (0, 0, 0.1)), offset(each, (0.75, 0, 0)), travel(each)]
        for name, each in controllers.items()
    }
    return figures | described(controllers["mpc"])


def bill(controller: Any) -> list[float]:
    """For a day, and the hours outside the band. Two days of settling are left out of the bill."""
    obs, _, rewards = played("building", controller)
    is_outside = (obs[..., 0] < house.COMFORT[0]) | (obs[..., 0] > house.COMFORT[1])
    return [round(float(-24 * rewards[:, 48:].mean()), 2), int(is_outside[:, 48:].sum()), int(is_outside[:, :48].sum())]


def building(folder: Path, seed: int) -> dict[str, Any]:
    planner, table = (
        Planning(fitted("building", folder, seed), lambda obs: house.known_future(obs, 100)),
        house.pi_logs(seed=seed),
    )
    return {
        "mpc": bill(planner),
        "linear": bill(BuildingMPC(PLANTS["building"].arx(table, 10), 0.16, 72)),
        "textbook_linear": bill(BuildingMPC(PLANTS["building"].arx(table, 4))),
        "pi": bill(house.BuildingPI()),
    } | described(planner)


def neutralizer(folder: Path, seed: int) -> dict[str, Any]:
    planner, linear = (
        Planning(fitted("neutralizer", folder, seed)),
        tracking("neutralizer", seed, 2, [tank.BASE], 1e-4, 0.1, 15),
    )
    controllers = {"mpc": planner, "linear": linear, "pi": tank.NeutralizerPI()}
    return {name: cost("neutralizer", each) for name, each in controllers.items()} | described(planner)


def heater(folder: Path, seed: int) -> dict[str, Any]:
    planner = Planning(fitted("heater", folder, seed))
    return {"mpc": cost("heater", planner), "true_equations": cost("heater", HeaterMPC())} | described(planner)


def reactor(folder: Path, seed: int) -> dict[str, Any]:
    obs, _, rewards = played("reactor", planner := Planning(fitted("reactor", folder, seed)))
    figures = {"mpc": round(float(-rewards.mean()), 5), "hottest": round(float(obs[..., 1].max()), 3)}
    return figures | {"true_equations": cost("reactor", ReactorMPC())} | described(planner)


def ablations(folder: Path, seed: int) -> dict[str, Any]:
    """No setting turns the estimate of the load off, and the network's share is the model's own choice."""
    with mock.patch.object(planner_module, "LOAD_FILTER", 0.0):
        controller = Planning(fitted("column", folder, seed))
        figures: dict[str, Any] = {"no_load_offsets": [offset(controller, each) for each in ((0, 0, 0.1), (0.75, 0, 0))]}
    figures["no_future_bill"] = bill(Planning(fitted("building", folder, seed)))
    for name in ("neutralizer", "reactor"):
        world = (model := fitted(name, folder, seed)).world_model
        world.dynamics.share.zero_()
        world.errors_ahead[0] = world.errors_ahead[1]
        figures[f"no_network_{name}"] = cost(name, Planning(model))
    return figures


def against_arx(
    model: Any, fits: list[Arx], obs: np.ndarray, actions: np.ndarray, inputs: np.ndarray, starts: Any
) -> list[float]:
    """The RMS error of ``simulate`` over 25 steps as a multiple of the best ARX model's, that error, and the coverage."""
    n, particles = fits[0].n_outputs, []
    real, record = np.array([obs[at + 1 : at + 1 + AHEAD, :n] for at in starts]), np.hstack([obs[:, :n], inputs])
    for at in starts:
        known = obs[at + 1 : at + 1 + AHEAD, n:] if obs.shape[1] > n else None
        past = obs[at - max(ORDERS) : at], actions[at - max(ORDERS) : at]
        particles.append(model.simulate(obs[at], actions[at : at + AHEAD], past=past, exogenous=known).observations[..., :n])

    def error(forecast: np.ndarray) -> float:
        return float(np.sqrt(np.square((forecast - real) / real.std((0, 1))).mean()))

    later = np.array([inputs[at : at + AHEAD] for at in starts])
    linear = [error(fit.forecast(np.array([record[at + 1 - fit.order : at + 1] for at in starts]), later)) for fit in fits]
    low, high = np.quantile(particles, [0.025, 0.975], axis=1)
    own = error(np.mean(particles, 1))
    return [round(float(each), 3) for each in (own / min(linear), own, np.mean((low <= real) & (real <= high)))]


def forecasts(folder: Path, seed: int) -> dict[str, Any]:
    """On other logs. The ARX model's order is the best on those."""
    figures = {}
    for name, plant in PLANTS.items():
        table, test = plant.logs(seed), plant.logs(seed + 1000)
        batch = np.asarray(test.get("batch", np.zeros(len(test))))
        starts = [at for at in range(max(ORDERS), len(test) - AHEAD) if batch[at - max(ORDERS)] == batch[at + AHEAD]]
        columns = (test[names].to_numpy() for names in (plant.observations, plant.actions, plant.causes + plant.actions))
        fits = [plant.arx(table, order) for order in ORDERS]
        figures[name] = against_arx(fitted(name, folder, seed), fits, *columns, starts[:: len(starts) // 80])
    return figures


def tanks(folder: Path, seed: int) -> dict[str, Any]:
    """Learn from the first record, and forecast the second."""
    table = pd.read_csv("cascaded_tanks.csv")
    data = Demonstrations.from_table(table[["yEst", "uEst"]].assign(reward=0.0), "yEst", "uEst", "reward")
    fits = [Arx(table[["yEst"]].to_numpy(), table[["uEst"]].to_numpy(), order) for order in ORDERS]
    (level, pump), figures = (table[[name]].to_numpy() for name in ("yVal", "uVal")), {}
    for cls in (MPC, MBSAC):
        model = cls.from_spaces(Box(0, 10, (1,)), Box(0, 10, (1,)), seed=seed).learn_offline(data, 0)
        found = against_arx(model, fits, level, pump, pump, range(40, len(table) - AHEAD, 10))
        figures[cls.__name__] = [*found, model.policy.window[2:], float(model.world_model.dynamics.share)]
    return figures


def returns(folder: Path, seed: int) -> dict[str, Any]:
    """The true return of 200 steps on the column, and ``estimate_return``'s low, mean and high."""
    model, env = fitted("column", folder, seed), gym.make(PLANTS["column"].task, max_episode_steps=200)
    controllers = {
        "tuned_pi": still.ColumnPI(),
        "blt_pi": still.ColumnPI((0.375, -0.075), (8.29, 23.6)),
        "sluggish_pi": still.ColumnPI((0.1, -0.04)),
        "p_only": still.ColumnPI((0.375, -0.075), (np.inf, np.inf)),
        "held": still.ColumnPI((0, 0)),
    }
    start, figures = np.tile(still.COMPOSITIONS, 2), {}
    for name, controller in controllers.items():
        true = np.mean([rewards.sum() for *_, rewards in episodes(env, controller, 200)])
        figures[name] = [round(float(each), 2) for each in (true, *model.estimate_return(controller, start, 200))]
    return figures


def actor(folder: Path, seed: int) -> dict[str, Any]:
    """MBSAC in the building, without its shield."""
    plant = PLANTS["building"]
    model = MBSAC("MlpPolicy", plant.task, seed=seed, **plant.settings).learn_offline(plant.data(seed), 3000)
    model.save(folder / "actor")
    return {"bill": bill(Planning(model.policy)), "history": model.policy.window[2:]}


class Trimmed:
    """An exported controller of the column, whose setpoints are shifted by ``gain`` times the sum of its errors."""

    def __init__(self, path: Path, gain: float) -> None:
        self.session, self.gain = onnxruntime.InferenceSession(path), gain
        self.reset()

    def reset(self) -> None:
        self.state, self.shift = None, np.zeros(4, np.float32)

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        self.shift[2:] += self.gain * (obs[2:] - obs[:2])
        state = np.zeros((1, self.session.get_inputs()[1].shape[1]), np.float32) if self.state is None else self.state
        inputs = {"obs": (obs + self.shift)[None], "state": state, "episode_start": np.array([self.state is None])}
        action, self.state = self.session.run(None, inputs)
        return action[0]


def actor_offset(folder: Path, seed: int) -> dict[str, Any]:
    """MBSAC's exported file on the column, alone and with an integrator around it: the cost and both offsets."""
    plant, path = PLANTS["column"], folder / "column.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        export_onnx(MBSAC("MlpPolicy", plant.task, seed=seed, **plant.settings).learn_offline(plant.data(seed), 3000), path)
    controllers = {"alone": Trimmed(path, 0), "trimmed": Trimmed(path, 0.01)}
    return {
        name: [cost("column", each), offset(each, (0, 0, 0.1)), offset(each, (0.75, 0, 0))]
        for name, each in controllers.items()
    }


def figure(folder: Path, seed: int) -> dict[str, Any]:
    logs = Demonstrations.from_table(house.pi_logs(120, seed + 1000), house.OBSERVATIONS, house.ACTIONS)
    drawn = views.figures(fitted("building", folder, seed), ViewOptions(folder, 1, house.OBSERVATIONS, logs))
    for name in ("plan", "gains"):
        drawn[name].savefig(folder / f"mpc_{name}.png", dpi=90)
    return {"file": str(folder / "mpc_plan.png")}


def from_scratch(task: str, horizon: int, seed: int, n_episodes: int) -> dict[str, Any]:
    """As the Zoo's entry has it."""
    model = MPC("MlpPolicy", task, horizon=horizon, seed=seed).learn(1000)
    scores = evaluate_policy(model, make_vec_env(task, seed=seed + 1000), n_episodes, return_episode_rewards=True)[0]
    return {"returns": np.round(scores).tolist(), "mean": round(float(np.mean(scores)), 1)}


def pendulum(folder: Path, seed: int) -> dict[str, Any]:
    return from_scratch("Pendulum-v1", 40, seed, 5)


def cartpole(folder: Path, seed: int) -> dict[str, Any]:
    return from_scratch("CartPole-v1", 24, seed, 2)


def speed(folder: Path, seed: int) -> dict[str, Any]:
    """Seconds for ``learn_offline`` on 4,000 rows, with a given reward and with a learned one. Run it on an idle machine."""
    plant, figures = PLANTS["column"], {}
    data = Demonstrations.from_table(plant.logs(seed), plant.observations, plant.actions, "reward")
    for name, reward_fn in (("given", still.reward), ("learned", None)):
        model, start = MPC("MlpPolicy", plant.task, seed=seed, exogenous=[2, 3], reward_fn=reward_fn), time.process_time()
        model.learn_offline(data)
        figures[name] = round(time.process_time() - start, 1)
    return figures


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The data may not support")
    plants = column, building, neutralizer, heater, reactor
    run_parts(
        __doc__,
        "logs/mpc",
        *plants,
        ablations,
        forecasts,
        tanks,
        returns,
        actor,
        actor_offset,
        figure,
        pendulum,
        cartpole,
        speed,
    )
