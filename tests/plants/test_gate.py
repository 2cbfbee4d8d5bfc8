"""No action reaches the plant but through the gate, whatever happens to the service that runs it."""

import sys
import types
import warnings
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise

from sb3_ext import MBSAC
from sb3_ext.checkpoint import ResumableCallback, resume
from sb3_ext.export import export_onnx
from sb3_ext.plants import shield
from tests.algorithms import CONTRACTS, tiny
from tests.plants import PI, Heater, drive, logs
from tests.support import differences, sb3_ext

pytestmark = pytest.mark.filterwarnings("ignore:The data may not support", "ignore:A reading", "ignore:.*real steps break")

SPACES = Heater().observation_space, Heater().action_space
TINY = CONTRACTS["hmbsac"].tiny | dict(seed=0)
NOISE = NormalActionNoise(np.zeros(1), np.ones(1))


def steady(obs):
    return np.float32([305])


class Endless(Heater):
    """It notes each action that is applied, and None for a reset."""

    def __init__(self):
        super().__init__()
        self.applied = []

    def reset(self, **options):
        self.applied.append(None)
        return super().reset(**options)

    def step(self, action):
        self.applied.append(float(action[0]))
        return *super().step(action)[:3], False, {}


@pytest.mark.parametrize("seed", range(3))
def test_no_sequence_of_events_breaks_the_limit_on_a_change_or_passes_the_shield_by(seed, monkeypatch):
    rng, plant, guarded, guard = np.random.default_rng(seed), Endless(), [], shield.guard
    monkeypatch.setattr(shield, "guard", lambda *arguments: guarded.append(guard(*arguments)) or guarded[-1])
    monkeypatch.setattr(shield, "LOOK_AHEAD", 2)
    monkeypatch.setattr(plant, "step", lambda action: check(action) or Endless.step(plant, action))
    settings = dict(observation_limits={0: (None, 330)}, backup_policy=steady, action_noise=NOISE, learning_starts=52)
    model, most, possible = MBSAC.from_spaces(*SPACES, **TINY | settings, max_action_change=2.0), 2.0, []

    if seed > 0:
        model.learn_offline(logs(3), 2)

    def check(action):
        last = plant.applied[-1]
        # If the limit is tightened while it is unknown which of two actions holds, none may be within it of both.
        assert last is None or abs(action[0] - last) <= max(most, np.ptp(possible or [0]) / 2 + 1e-4)
        possible.append(float(action[0]))
        assert action[0] == model.policy.to_actions(guarded[-1]).item() or action[0] == pytest.approx(last, abs=1e-3)

    obs = plant.reset(seed=seed)[0]
    for event in rng.choice(["step"] * 6 + ["unsent", "unanswered", "nan", "spike", "restart", "override", "learn"], 90):
        if event == "learn":
            model.set_env(plant)
            obs, model.env = model.learn(4, reset_num_timesteps=False)._last_obs[0], None
        elif event == "restart":
            model.save("model", with_steps=bool(rng.integers(2)))
            model = MBSAC.load("model", max_action_change=(most := rng.uniform(1, 4)))
        elif event == "override":
            model.max_action_change, model.observation_limits = (most := rng.uniform(1, 4)), {0: (None, rng.uniform(320, 330))}
        elif event == "unsent":
            possible.append(float(model.act(obs)[0]))
            model.skip_step()
        else:
            seen = {"nan": obs * np.nan, "spike": obs * 30}.get(event, obs) if plant.applied[-1] is not None else obs
            obs, reward, *flags, _ = plant.step(action := model.act(seen))
            model.skip_step() if event == "unanswered" else model.observe(seen, action, reward, obs, *flags)
        if event in ("step", "nan", "spike", "learn"):
            possible[:] = [action for action in plant.applied[-1:] if action]
    assert len(plant.applied) > 50 and (seed == 0 or np.ptp([action for action in plant.applied if action]) > 4)


def test_with_a_backup_no_random_action_is_applied_before_there_is_a_model_in_training_or_in_evaluations():
    plant = Endless()
    model = tiny("mbsac", plant, observation_limits={0: (None, 330)}, backup_policy=steady, learning_starts=99).learn(50)
    evaluate_policy(model, make_vec_env(lambda: gym.wrappers.TimeLimit(plant, 5)), 2)
    assert set(plant.applied) == {None, 305}


def test_predict_carries_the_backups_state_and_resets_it_with_the_episode():
    model, own = tiny("mbsac", Heater(), observation_limits={0: (None, 330)}, backup_policy=PI()), PI()
    state, obs = None, np.float32([300])
    for starts in (True, False, False, True, False):
        own.total = 0.0 if starts else own.total
        action, state = model.predict(obs, state, np.array([starts]))
        assert action == pytest.approx(own(obs), abs=1e-3)


def test_a_plant_that_starts_outside_its_limit_is_brought_in():
    env = gym.wrappers.TimeLimit(Endless(), 999)
    env.unwrapped.gain = 0.03
    settings = dict(observation_limits={0: (325, None)}, warmup_policy=lambda obs: [328.0], learning_starts=99)
    assert tiny("mbsac", env, action_noise=NOISE, **settings).learn(90)._last_obs > 325


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    path = tmp_path_factory.mktemp("limited") / "model.zip"
    MBSAC.from_spaces(*SPACES, **TINY, history=(1, 2), max_action_change=1.0).learn_offline(logs(5), 5).save(path)
    return path


def test_a_takeover_and_a_missing_reading_are_the_same_in_act_predict_and_the_exported_file(limited):
    export_onnx(model := MBSAC.load(limited, gradient_steps=0), "model.onnx")
    session, readings, actions = (
        onnxruntime.InferenceSession("model.onnx"),
        np.float32([300, 301, np.nan, np.inf, 302, 303]),
        [],
    )
    [carried] = state = model.start_state([300], [285])
    for step, (obs, next_obs) in enumerate(zip(readings[:, None], readings[1:, None], strict=False)):
        action, state = model.predict(obs, state, deterministic=True)
        exported, carried = session.run(None, {"obs": obs[None], "state": carried, "episode_start": np.array([False])})
        assert model.act(obs, True, last_action=None if step else [285]) == pytest.approx(action, abs=1e-3) == exported[0]
        model.observe(obs, action, -next_obs[0], next_obs, False, False)
        actions.append(action.item())
    assert actions == pytest.approx([286, 287, 287, 287, 288], abs=0.01) and model.replay_buffer.size() == 2


def test_a_gap_keeps_the_window(limited):
    drive(model := MBSAC.load(limited, gradient_steps=0), Heater(), 3)
    model.save("model")
    past = model._gate.state[0, 1:].tolist()
    (restarted := MBSAC.load("model")).act([315])
    assert restarted._gate.state[0].tolist() == [315, *past] and past[-1] == 1


def test_limits_that_the_policy_has_not_learned_are_not_exported_in_silence(limited):
    model = MBSAC.load(limited, observation_limits={0: (None, 325)})
    with pytest.warns(UserWarning, match="only 0 updates under its present limits"):
        model.check_export()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model._n_updates += 1000
        model.check_export()


@pytest.mark.parametrize("name", ["constraint_fn", "reward_fn", "backup_policy"])
def test_a_function_that_has_moved_is_an_error_by_name_unless_it_is_given_or_not_needed(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "rules", module := types.ModuleType("rules"))
    exec("def rule(obs, action=None, next_obs=None): return obs[..., 0] - (9 if action is None else 999)", vars(module))
    MBSAC.from_spaces(*SPACES, **TINY, **{name: module.rule}).save("model")
    rule = vars(module).pop("rule")
    with pytest.warns(UserWarning, match=f"{name} is missing"):
        MBSAC.load("model").save("again")
        model = MBSAC.load("again")
    for use in (lambda: model.act([300]), lambda: MBSAC.load("model", Heater())):
        with pytest.raises(ValueError, match=f"Give {name} again"):
            use()
    assert model.policy.predict([300])[0].shape == MBSAC.load("model", **{name: rule}).act([300]).shape


def test_bytecode_from_another_python_is_never_run():
    MBSAC.from_spaces(*SPACES, **TINY, reward_fn=lambda obs, action, next_obs: obs[:, 0], backup_policy=steady).save("model")
    with zipfile.ZipFile("model.zip") as old, zipfile.ZipFile("moved.zip", "w") as new:
        for name in old.namelist():
            new.writestr(name, "- Python: 3.2.1" if name == "system_info.txt" else old.read(name))
    with pytest.raises(ValueError, match="reward_fn is missing: it was saved as the bytecode of Python 3"):
        MBSAC.load("moved", Heater())
    assert MBSAC.load("moved", Heater(), reward_fn=None).backup_policy is steady


def test_a_copy_without_steps_leaves_the_working_file_its_own():
    drive(model := MBSAC.from_spaces(*SPACES, **TINY), Heater(), 5)
    for path, with_steps in (("own", True), ("copy", False), ("own", None)):
        model.save(path, with_steps=with_steps)
    assert [MBSAC.load(path).replay_buffer.size() for path in ("own", "copy")] == [5, 0]


@pytest.mark.parametrize("way", ["act", "load", "set_env"])
def test_the_steps_of_several_simulators_go_on_to_one_plant(way):
    model = tiny("mbsac", make_vec_env(Heater, 3, seed=0), history=0).learn(30)
    before = model._replay().read()[0]
    model.save("model", with_steps=True)
    if way == "set_env":
        model.set_env(Heater())
    model = model if way == "set_env" else MBSAC.load("model", Heater() if way == "load" else None)
    drive(model, Heater(), 2) if way == "act" else model.learn(2)
    after = model._replay().read()[0]
    assert after.steps.obs[:30].equal(before.steps.obs) and after.ages.tolist() == [*range(10)] * 3 + [0, 1]


def test_a_resume_with_steps_in_a_full_buffer_is_exact():
    def model():
        (new := tiny("mbsac", Heater(), buffer_size=25)).save("model", with_steps=True)
        return new

    unbroken = model().learn(70)
    model().learn(40, ResumableCallback(0, "run"))
    assert differences(unbroken, resume("run", Heater(), total_timesteps=70)) == []


@pytest.mark.parametrize(
    ("obs", "action"), [(SPACES[0], gym.spaces.Discrete(10_000)), (gym.spaces.Box(0, 1, (10**6,)), SPACES[1])]
)
def test_a_space_that_is_too_large_is_refused(obs, action):
    with pytest.raises(ValueError, match=r"only supports (256 alternatives|states of 4096 numbers)"):
        MBSAC.from_spaces(obs, action, buffer_size=10)


def test_a_run_is_exported_without_the_module_of_its_functions(monkeypatch):
    monkeypatch.setitem(sys.modules, "rules", module := types.ModuleType("rules"))
    module.reward = lambda obs, action, next_obs: next_obs[:, 0]
    Path("entry.yml").write_text("Pendulum-v1: {policy: MlpPolicy, n_timesteps: 5, reward_fn: rules.reward}")
    sb3_ext("train", "--algo", "mbsac", "--env", "Pendulum-v1", "-conf", "entry.yml", "--eval-freq", "-1")
    del module.reward
    sb3_ext("export", "logs/mbsac/Pendulum-v1_1", "--out", "policy.onnx")
    assert onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": np.zeros((1, 3), np.float32)})[0].shape == (1, 1)
