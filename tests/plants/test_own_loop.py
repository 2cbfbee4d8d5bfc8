"""``act`` and ``observe``, and a service that is restarted."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th

from sb3_ext import HMBSAC
from sb3_ext.hmbsac import mbsac
from sb3_ext.offpolicy import compiler
from tests.algorithms import CONTRACTS, tiny
from tests.plants import PI, Heater, drive, logs
from tests.support import logged, snapshot

SPACES = Heater().observation_space, Heater().action_space
TINY = CONTRACTS["hmbsac"].tiny | dict(seed=0)


@pytest.mark.parametrize("name", ["hmbsac", "mbsac"])
def test_the_users_own_loop_trains_as_learn_does_and_logs(name):
    expected = snapshot(tiny(name, Heater()).learn(44))
    model = type(tiny(name)).from_spaces(*SPACES, **TINY, tensorboard_log="tb")
    drive(model, Heater(), 44)
    assert model.env is None
    th.testing.assert_close(snapshot(model), expected, atol=1e-3, rtol=1e-3)
    assert [step for step, _ in logged(next(Path("tb").iterdir()))["rollout/ep_rew_mean"]] == [20, 40]


def test_the_loop_goes_on_after_a_load_in_the_middle_of_a_step():
    model, env = HMBSAC.from_spaces(*SPACES, **TINY), Heater()
    obs = drive(model, env, 30)
    action = model.act(obs)
    model.save("model")
    loaded = HMBSAC.load("model")
    next_obs, *outcome, _ = env.step(action)
    loaded.observe(obs, action, outcome[0], next_obs, *outcome[1:])
    drive(loaded, env, 40, next_obs)
    assert (loaded.num_timesteps, loaded.replay_buffer.size()) == (71, 41) and loaded._n_updates > model._n_updates


def test_mistakes_in_the_loop_are_named_and_store_nothing():
    model = HMBSAC.from_spaces(*SPACES, **TINY)
    good = dict(obs=[300], action=[310], reward=-1.0, next_obs=[301], terminated=False, truncated=False)
    with pytest.raises(ValueError, match="without an act"):
        model.observe(**good)
    with pytest.raises(ValueError, match="obs holds NaN"):
        model.act([np.nan])
    model.act([300])
    with pytest.raises(ValueError, match="twice in a row"):
        model.act([300])
    for name, bad in dict(obs=[301], action=[37], reward=np.nan, next_obs=[1, 2], terminated="no", truncated=2).items():
        with pytest.raises(ValueError, match=f"^{name} "):
            model.observe(**good | {name: bad})
    assert (model.num_timesteps, model.replay_buffer.size()) == (0, 0)
    model.observe(**good)
    assert model.replay_buffer.size() == 1
    with pytest.raises(ValueError, match="learn needs an environment"):
        model.learn(1)


def ages(model):
    return model._replay().read()[0].ages.tolist()


def test_no_sequence_runs_across_a_lost_step_or_a_restart():
    model, env = HMBSAC.from_spaces(*SPACES, **TINY), Heater()
    model.act(drive(model, env, 2))
    model.skip_step()
    obs = drive(model, env, 2, env.step([330])[0])
    model.save("model", with_steps=True)
    drive(unbroken := HMBSAC.load("model"), env, 2, obs)
    drive(restarted := HMBSAC.load("model"), env, 2, env.step([330])[0])
    assert (ages(unbroken), ages(restarted)) == ([0, 1, 0, 1, 2, 3], [0, 1, 0, 1, 0, 1])


def test_an_untrained_model_gives_no_deterministic_action_but_its_controllers():
    with pytest.raises(ValueError, match="untrained"):
        HMBSAC.from_spaces(*SPACES, **TINY).act([300], deterministic=True)
    assert HMBSAC.from_spaces(*SPACES, **TINY, warmup_policy=PI()).act([300], deterministic=True) == pytest.approx(315.5)


def test_observe_never_calls_the_compiler(monkeypatch):
    calls = []
    monkeypatch.setattr(mbsac, "MIN_UPDATES_TO_COMPILE", 1)
    monkeypatch.setattr(compiler, "_compiled_update", lambda function, on_cpu: calls.append(function) or function)
    model = HMBSAC.from_spaces(*SPACES, **TINY).learn_offline(logs(2), 2)
    n_calls, n_updates = len(calls), model._n_updates
    drive(model, Heater(), 20)
    assert len(calls) == n_calls > 0 and model._n_updates > n_updates


@pytest.mark.parametrize("buffer_size", [1000, 16])
def test_one_file_holds_the_model_and_its_steps_also_through_a_plain_save(buffer_size):
    model = HMBSAC.from_spaces(*SPACES, **TINY | dict(buffer_size=buffer_size))
    drive(model, Heater(), 25)
    model.save("without")
    model.save("model", with_steps=True)
    HMBSAC.load("model").save("model")
    for loaded in (HMBSAC.load("model"), HMBSAC.load("model", buffer_size=5000)):
        th.testing.assert_close(loaded._replay().read()[0].steps, model._replay().read()[0].steps)
        assert (loaded._ledger.n_seen, loaded._ledger.n_new) == (25, model._ledger.n_new)
    assert HMBSAC.load("without").replay_buffer.size() == 0
    with pytest.raises(ValueError, match="buffer_size=10 cannot hold"):
        HMBSAC.load("model", buffer_size=10)


def test_a_file_of_steps_is_not_overwritten_or_misread():
    model = HMBSAC.from_spaces(*SPACES, **TINY)
    drive(model, Heater(), 20)
    model.save("model")
    model.save_replay_buffer("steps")
    drive(forgetful := HMBSAC.load("model"), Heater(), 1)
    with pytest.raises(FileExistsError, match="load_replay_buffer"):
        forgetful.save_replay_buffer("steps")
    with pytest.raises(ValueError, match="action space"):
        HMBSAC.from_spaces(SPACES[0], gym.spaces.Box(0, 100, (1,)), **TINY).load_replay_buffer("steps")
    larger = HMBSAC.load("model", buffer_size=7000)
    larger.load_replay_buffer("steps")
    larger.save_replay_buffer("steps")
    assert (larger.replay_buffer.buffer_size, larger.replay_buffer.size(), larger._ledger.n_seen) == (7000, 20, 20)
