"""Trials in real episodes, on a larger task that terminates."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import HMBSAC
from sb3_ext.checkpoint import ResumableCallback, resume
from sb3_ext.hmbsac import real_trials, rules
from sb3_ext.hmbsac.real_trials import RealTrials
from tests.algorithms import tiny
from tests.hmbsac.test_logs import drive
from tests.support import SignalAt, ToyEnv, differences, logged


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    """They begin at step 30, and last for 10 steps."""
    monkeypatch.setattr(rules, "PLENTY", 6)
    monkeypatch.setattr(real_trials, "TRIAL_STEPS", 10)


def play(trials, *episodes):
    """Whether the trial is won after each episode, which is a list of rewards."""
    verdicts = []
    for rewards in episodes:
        for reward in rewards:
            trials.count_step(reward, 1)
        verdicts.append(trials.end_episode())
    return verdicts


@pytest.mark.parametrize(
    ("episodes", "verdicts", "record", "is_open"),
    [
        ([[1] * 10], [True], 10, False),
        ([[2] * 4], [False], 6, True),
        ([[2] * 4, [1] * 4, [2] * 5], [False, False, True], 22 / 3, False),
        ([[2] * 4, [0] * 4, [9] * 10], [False, False, False], 6, False),
        ([[0.5] * 10], [False], 6, False),
        ([[1] * 6 + [0] * 4], [True], 6, False),
        ([[]], [False], 6, True),
    ],
)
def test_a_trial_is_lost_at_once_and_won_only_at_its_full_length(episodes, verdicts, record, is_open):
    trials = RealTrials(6, n_losses=1)
    trials.open()
    assert play(trials, *episodes) == verdicts
    assert (trials.record, trials.is_open) == (record, is_open)
    assert trials.n_losses == (1 if is_open else 0 if any(verdicts) else 2)


def test_a_record_lapses_after_three_losses_in_a_row():
    trials, records = RealTrials(6), []
    for _ in range(4):
        trials.open()
        play(trials, [-1] * 10)
        records.append(trials.record)
    assert records == [6, 6, 6, -10]


def test_the_next_trial_waits_twice_as_long_as_the_last_and_then_for_an_episode_but_not_for_ever():
    trials, due = RealTrials(6), []
    trials.open()
    assert not trials.is_due(True)
    play(trials, [0] * 4)
    for _ in range(40):
        due.append((trials.is_due(True), trials.is_due(False)))
        trials.count_step(0, 1)
    assert [column.index(True) for column in zip(*due, strict=True)] == [8, 38]


class Falls(ToyEnv):
    """A larger task. Every step pays ``pay``."""

    def __init__(self, length=5, terminates=True):
        super().__init__(action="asymmetric", length=length, terminates=terminates)
        self.observation_space, self.pay = spaces.Box(-1, 1, (7,)), 1.0

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.pay, *rest


def agent(env, name="hmbsac", **settings):
    return tiny(name, env, **dict(gradient_steps=1, train_freq=1, learning_rate=0.01) | settings)


def acts(model):
    return model.predict(np.full(7, 0.1), deterministic=True)[0]


@pytest.mark.parametrize("name", ["hmbsac", "mbsac"])
@pytest.mark.parametrize(("pay", "is_kept"), [(0.9, True), (1.1, False)])
def test_the_actor_that_predict_uses_stays_until_one_earns_as_much_in_real_episodes(name, pay, is_kept):
    env = Falls()
    model = agent(env, name, tensorboard_log="runs").learn(40)
    before, env.pay = acts(model), pay
    model.learn(29, reset_num_timesteps=False)
    assert acts(model) == pytest.approx(before, abs=1e-4)
    model.learn(6, reset_num_timesteps=False)
    assert np.allclose(acts(model), before, rtol=0, atol=1e-4) is is_kept
    assert logged(model.logger.dir)["train/trial_record"][-1][1] == pytest.approx(5 if is_kept else 5.5)


@pytest.mark.parametrize("n_envs", [1, 2])
def test_the_actor_that_wins_is_the_one_that_played_without_noise_in_the_first_environment(n_envs):
    noise = NormalActionNoise(np.zeros(2), np.full(2, 0.3))
    model = agent(make_vec_env(Falls, n_envs), action_noise=noise).learn(70 if n_envs == 1 else 80)
    buffer = model.replay_buffer
    for column in range(n_envs):
        obs, applied = buffer.observations[: buffer.pos, column], buffer.actions[: buffer.pos, column]
        matches = np.isclose(model.predict(obs, deterministic=True)[0], model.policy.unscale_action(applied), 0, 1e-4)
        assert matches.all(1).nonzero()[0].tolist() == (list(range(buffer.pos - 10, buffer.pos)) if column == 0 else [])


def test_the_holder_of_a_lapsed_record_is_tried_again_so_that_a_harder_task_does_not_keep_it_for_good():
    env = Falls()
    model = agent(env).learn(40)
    before, env.pay = acts(model), 0.5
    model.learn(75, reset_num_timesteps=False)
    assert model._real_trials.record == 2.5
    assert acts(model) == pytest.approx(before, abs=1e-4)
    model.learn(30, reset_num_timesteps=False)
    assert acts(model) != pytest.approx(before, abs=1e-4)


def test_trials_count_the_tasks_own_rewards():
    assert agent(VecNormalize(make_vec_env(Falls))).learn(40)._real_trials.record == 5


def test_trials_go_on_when_no_episode_ends_any_more():
    env = Falls()
    model = agent(env).learn(28)
    env.length = 1000
    model.learn(42, reset_num_timesteps=False)
    assert model._real_trials.record == 10
    before = acts(model)
    model.learn(60, reset_num_timesteps=False)
    assert acts(model) != pytest.approx(before, abs=1e-4)


def test_trials_go_on_through_many_short_runs_that_each_begin_with_a_load():
    model = agent(Falls()).learn(40)
    before = acts(model)
    for _ in range(7):
        model.save("model")
        model = HMBSAC.load("model", Falls()).learn(5)
    assert acts(model) != pytest.approx(before, abs=1e-4)


def test_a_resume_inside_a_trial_is_exact():
    unbroken, stopped = agent("Hopper-v5").learn(110), agent("Hopper-v5")
    in_trial = 3 + next(step for step in unbroken.replay_buffer.dones[:, 0].nonzero()[0] if step >= 30)
    with pytest.raises(SystemExit):
        stopped.learn(110, [SignalAt(in_trial), ResumableCallback(0, "run")])
    assert stopped._real_trials.is_open
    resumed = resume("run", "Hopper-v5")
    assert differences(unbroken, resumed) == [] and resumed._real_trials == unbroken._real_trials


def follows_the_average(model):
    return th.equal(model.policy.chosen_actor.weights[0], model.policy.average_actor.weights[0])


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (lambda: ToyEnv(terminates=True), {}),
        (lambda: make_vec_env(Falls, 4), {}),
        (Falls, dict(pessimism=1)),
        (Falls, dict(real_ratio=1)),
    ],
)
def test_elsewhere_predict_follows_the_average(env, settings):
    assert follows_the_average(agent(env(), **settings).learn(48))


def test_there_are_none_where_no_episode_terminates():
    assert agent(Falls(terminates=False)).learn(40)._real_trials is None


def test_there_are_none_in_a_users_own_loop():
    model = agent(Falls()).learn(35)
    assert not follows_the_average(model)
    drive(model, Falls(), 2)
    assert follows_the_average(model)
