import math
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext.envs import building, column, neutralizer, sparse_pendulum
from sb3_ext.envs.four_rooms import CELLS
from sb3_ext.envs.heater import HeaterPI
from sb3_ext.envs.quad_tank import QuadTankPI
from sb3_ext.envs.reactor import LIMIT, ReactorPI
from sb3_ext.experiments.callbacks import ChangeEnvCallback
from tests.algorithms import tiny


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric)")
@pytest.mark.parametrize("env_id", [env_id for env_id in gym.registry if env_id.startswith("SB3Ext/")])
def test_passes_gymnasiums_checker(env_id):
    env = gym.make(env_id, render_mode="rgb_array").unwrapped
    check_env(env)
    assert env.render().min() < 255


def test_point():
    env = gym.make("SB3Ext/Point-v0")
    start, _ = env.reset(seed=0)
    obs, reward, *_ = env.step(np.float32([5, -0.05]))
    assert np.linalg.norm(start) == pytest.approx(1)
    assert obs - start == pytest.approx([0.1, -0.05], abs=1e-6)
    assert reward == pytest.approx(-obs @ obs)


def test_sparse_pendulum_reward():
    next_obs = th.tensor([[1.0, 0, 0.5], [0.85, 0, 0], [1, 0, -1], [-1, 0, 0], [1, 0, 0]])
    action = th.tensor([[0.1], [0], [0], [1], [-0.2]])
    assert sparse_pendulum.reward(None, action, next_obs).tolist() == pytest.approx(
        [1, 0.1, 0.1, -0.2, 1 - 0.2 * 0.9], abs=1e-5
    )


def test_sparse_pendulum_pays_nothing_at_rest_and_cannot_be_lifted_in_one_swing():
    env = gym.make("SB3Ext/SparsePendulum-v0")
    for torque, total in ((0, 0), (1, -80)):
        env.reset()
        steps = [env.step(np.float32([torque])) for _ in range(400)]
        assert sum(step[1] for step in steps) == pytest.approx(total, abs=1e-3)
        assert max(step[0][0] for step in steps) < 0.5
        assert steps[-1][3] and not steps[-2][3]


def test_sparse_pendulum_step():
    env = gym.make("SB3Ext/SparsePendulum-v0").unwrapped
    env.angle, env.speed = math.pi / 2, 2.0
    assert env.step(np.float32([0.5]))[0][2] == pytest.approx(2 + (9.81 / 0.5 + (0.5 - 0.01) / 0.075) / 80)


def test_four_rooms_slips_to_a_free_neighbour_instead_of_moving():
    env = gym.make("SB3Ext/FourRooms-v0").unwrapped
    env.reset(seed=0)
    assert env.observation_space.n == 104 and CELLS[env.goal] == (7, 9)
    reached = Counter()
    for _ in range(6000):
        env.position = CELLS.index((1, 1))
        reached[CELLS[env.step(0)[0]]] += 1 / 6000
    assert reached == pytest.approx({(1, 1): 2 / 3, (1, 2): 1 / 6, (2, 1): 1 / 6}, abs=0.02)
    assert {env.reset()[0] for _ in range(2000)} == set(range(104)) - {env.goal}


def test_four_rooms_goal_moves():
    env = gym.make("SB3Ext/FourRooms-v0", goal=[1, 1]).unwrapped
    env.reset(seed=0)
    goals = {env.move_goal() or CELLS[env.goal] for _ in range(300)}
    assert goals == {(row, column) for row in range(8, 12) for column in range(7, 12)}
    with pytest.raises(ValueError, match="free cell"):
        env.move_goal((0, 0))


@pytest.mark.parametrize("follows_cue", [True, False])
def test_t_maze_shows_its_cue_once(follows_cue):
    env, later = gym.make("SB3Ext/TMaze-v0", length=3), set()
    for seed in range(6):
        cue = env.reset(seed=seed)[0].argmax()
        later.add(tuple(env.step(action)[0].argmax() for action in (1, 0, 0, 2, 0, 0)))
        assert env.step(1 + (cue if follows_cue else 1 - cue))[1:] == (follows_cue, True, False, {"is_success": follows_cue})
    assert later == {(2, 2, 2, 2, 3, 3)}
    env.reset()
    assert [env.step(0)[3] for _ in range(20)] == [False] * 19 + [True]


def test_a_task_changes_for_training_and_evaluation_alike():
    evaluation = EvalCallback(make_vec_env("SB3Ext/FourRooms-v0"), eval_freq=0)
    model, change = tiny("option_ppo", "SB3Ext/FourRooms-v0"), ChangeEnvCallback(10, "move_goal", dict(goal=[9, 9]))
    for goal in ((7, 9), (9, 9)):
        model.learn(10, [change, evaluation], reset_num_timesteps=False)
        assert model.env.get_attr("goal") == evaluation.eval_env.get_attr("goal") == [CELLS.index(goal)]


def test_quad_tank_rests_at_johanssons_operating_point():
    """The paper measured 12.4, 12.7, 1.8 and 1.4 cm at 3 V."""
    env = gym.make("SB3Ext/QuadTank-v0", sensor_noise=0)
    env.reset(seed=0)
    for _ in range(200):
        obs, _, terminated, truncated, _ = env.step(np.float32([3, 3]))
        if truncated:
            break
    assert obs[:4] == pytest.approx([12.4, 12.7, 1.8, 1.4], abs=0.25) and not terminated
    assert env.step(np.float32([3, 3]))[1] == pytest.approx(-np.square(obs[:2] - obs[4:]).sum(), rel=0.02)


def test_quad_tank_overflows_at_a_cost_and_its_pi_does_not():
    env, controller, costs = gym.make("SB3Ext/QuadTank-v0"), QuadTankPI(), []
    env.reset(seed=0)
    ending = next(step for step in (env.step(np.float32([10, 10])) for _ in range(20)) if step[2])
    assert -10_300 < ending[1] < -10_000
    for seed in range(100):
        (obs, _), truncated = env.reset(seed=seed), False
        controller.reset()
        while not truncated:
            obs, reward, _, truncated, _ = env.step(controller(obs))
            costs.append(-reward)
    assert sum(costs) / 100 == pytest.approx(75.1, abs=0.1)


def test_the_heater_answers_after_its_dead_time_and_settles_where_its_equations_say():
    def course(power):
        env = gym.make("SB3Ext/Heater-v0", delay=4)
        env.reset(seed=0)
        return np.array([env.step(np.float32([power]))[0][0] for _ in range(150)])

    moved, kept = course(100), course(50)
    assert np.array_equal(moved[:4], kept[:4]) and moved[7] > kept[7] + 1
    # At rest, 200 · 100 / 5720 W leave at 0.06 − 0.01² / 0.06 per kelvin.
    assert moved[-1] == pytest.approx(21 + 200 * 100 / 5720 / (0.06 - 0.01**2 / 0.06), abs=0.4)
    assert HeaterPI(2, highest_setpoint=50)(np.float32([45, 58])) == 60


def test_the_reactors_pi_keeps_the_limit_that_a_hot_jacket_breaks():
    def excess(controller):
        env = gym.make("SB3Ext/Reactor-v0")
        steps = [(env.reset(seed=1)[0],)]
        for _ in range(60):
            steps.append(env.step(controller(steps[-1][0])))
        assert steps[-1][3] and steps[-1][4]["excess"] == pytest.approx(max(steps[-1][0][1] - LIMIT, 0), abs=1e-4)
        return max(step[4]["excess"] for step in steps[1:])

    assert excess(ReactorPI()) == 0 and excess(lambda obs: np.float32([302])) > 1


@pytest.mark.parametrize(
    ("cause", "gains", "dead_times"), [(0, [12.8, 6.6], [1, 7]), (1, [-18.9, -19.4], [3, 3]), (2, [3.8, 4.9], [8, 3])]
)
def test_the_column_has_wood_and_berrys_gains_and_dead_times(cause, gains, dead_times):
    def course(change):
        env = gym.make("SB3Ext/Column-v0", script=lambda minute: (0, 0, change[2]))
        env.reset(seed=0)
        return np.array([env.step(column.FLOWS + change[:2])[0][:2] for _ in range(200)])

    response = (course(0.1 * np.eye(3)[cause]) - course(np.zeros(3))) / 0.1
    assert response[-1] == pytest.approx(gains, abs=0.01)
    assert (abs(response) > 0.01).argmax(0).tolist() == dead_times


def test_the_building_keeps_what_its_observation_foretells():
    env, thermostat = gym.make("SB3Ext/Building-v0"), building.BuildingPI()
    steps = [(env.reset(seed=0)[0],)]
    for _ in range(384):
        steps.append(env.step(thermostat(steps[-1][0])))
    seen = np.array([step[0] for step in steps])
    foretold = building.known_future(seen[17], 30)
    assert foretold[:, 2:] == pytest.approx(seen[18:48, 3:], abs=1e-6)
    assert foretold[5, 0] == seen[23, 1] and np.array_equal(seen[6:, 1], seen[:-6, 2])
    assert 20 < seen[:, 0].min() < 20.3
    # What comes in leaves through the walls, at 0.12 kW for each kelvin.
    heat = np.array([-step[1] for step in steps[1:]]) / seen[:-1, 3]
    assert heat[48:].mean() + 0.15 == pytest.approx(0.12 * (seen[48:, 0] - seen[48:, 1]).mean(), abs=0.1)


def test_the_neutralizer_rests_at_the_papers_operating_point_and_its_gain_changes_tenfold():
    assert neutralizer.mixture(15.6) == pytest.approx([-4.32e-4, 5.28e-4], rel=0.01)
    flows = np.linspace(12, 18, 301)
    ph = np.array([neutralizer.ph_of(neutralizer.mixture(flow)) for flow in flows])
    gains = np.gradient(ph, flows)[(ph > 6) & (ph < 9)]
    assert np.interp(15.6, flows, ph) == pytest.approx(7, abs=0.03)
    assert gains.max() / gains.min() == pytest.approx(10, rel=0.05)


@pytest.mark.parametrize("plant", [building, column, neutralizer])
def test_a_plants_logs_are_one_record_whose_rewards_its_function_gives(plant):
    logs = plant.pi_logs(1100, seed=1)
    obs, actions = logs[plant.OBSERVATIONS].to_numpy(), logs[plant.ACTIONS].to_numpy()
    assert plant.reward(obs[:-1], actions[:-1], obs[1:]) == pytest.approx(logs.reward[:-1].to_numpy(), abs=1e-4)
    assert logs.equals(plant.pi_logs(1100, seed=1)) and not logs.equals(plant.pi_logs(1100, seed=2))


@pytest.mark.parametrize(
    ("env_id", "controller"), [("SB3Ext/Column-v0", column.ColumnPI), ("SB3Ext/Neutralizer-v0", neutralizer.NeutralizerPI)]
)
def test_a_plants_pi_does_far_better_than_held_valves(env_id, controller):
    def cost(act):
        env = gym.make(env_id)
        steps = [(env.reset(seed=0)[0], 0)]
        for _ in range(400):
            steps.append(env.step(act(steps[-1][0])))
        return -sum(step[1] for step in steps)

    rest = controller()(np.zeros(4))
    assert cost(controller()) < 0.2 * cost(lambda obs: rest)
