"""Three episodes of four steps, in the layouts that people have. The first terminates, and the others time out."""

import warnings

import gymnasium as gym
import h5py
import numpy as np
import pytest
from gymnasium.envs.classic_control import PendulumEnv
from rl_zoo3.wrappers import FrameSkip
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext.demonstrations import load_demonstrations
from tests.support import ToyEnv, sb3_ext

STEP = np.arange(12)
OBS = np.linspace(-0.9, 0.9, 36, dtype=np.float32).reshape(12, 3)
ACTIONS = np.linspace(-1, 1, 24, dtype=np.float32).reshape(12, 2)
FIRST, LAST, TERMINATED = STEP % 4 == 0, STEP % 4 == 3, STEP == 3
NEXT_OBS = np.where(LAST[:, None], -OBS, np.roll(OBS, -1, 0))
STEPS = dict(observations=OBS, actions=ACTIONS)


def loaded(env=None, **arrays):
    np.savez("expert.npz", **arrays)
    return load_demonstrations("expert.npz", env or ToyEnv())


def assert_three_episodes(data):
    assert data.ends.tolist() == [4, 8, 12]
    np.testing.assert_array_equal(np.c_[data.observations, data.actions], np.c_[OBS, ACTIONS])


@pytest.mark.parametrize(
    "marks",
    [
        dict(terminals=TERMINATED, timeouts=LAST & ~TERMINATED),
        dict(terminated=TERMINATED, dones=LAST),
        dict(terminations=TERMINATED, episode_starts=FIRST),
        dict(terminations=TERMINATED, episode_id=STEP // 4 + 7),
        dict(terminations=TERMINATED, next_observations=NEXT_OBS),
        dict(truncations=LAST & ~TERMINATED, terminal=LAST),
        dict(is_first=FIRST, is_last=LAST, is_terminal=TERMINATED),
    ],
    ids="+".join,
)
def test_marks_that_tell_a_termination_from_a_time_out(marks):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_three_episodes(data := loaded(**STEPS, **marks))
    np.testing.assert_array_equal(data.terminations, TERMINATED)


@pytest.mark.parametrize(("limit", "n_terminated"), [(4, 0), (9, 3)])
@pytest.mark.parametrize("skip", [1, 3])
def test_dones_are_judged_by_the_time_limit_and_that_is_said(limit, n_terminated, skip):
    env = FrameSkip(gym.wrappers.TimeLimit(ToyEnv(), limit * skip), skip)
    with pytest.warns(UserWarning, match=f"{n_terminated} of them are assumed to have terminated .*{limit} steps"):
        assert_three_episodes(data := loaded(env, **STEPS, dones=LAST))
    assert data.terminations.sum() == n_terminated


@pytest.mark.filterwarnings("ignore:The demonstrations mark")
def test_other_shapes_and_names():
    by_episode = dict(observations=OBS.reshape(3, 4, 3), actions=ACTIONS.reshape(3, 4, 2))
    assert_three_episodes(loaded(**by_episode))
    assert_three_episodes(loaded(obs=OBS, actions=ACTIONS, episode_starts=FIRST, episode_returns=np.ones(3)))
    assert_three_episodes(loaded(**STEPS, episode_ends=[4, 8, 12]))
    assert_three_episodes(loaded(gym.wrappers.TimeLimit(ToyEnv(), 4), **STEPS))
    episodes = [dict(obs=OBS[:5], action=ACTIONS[:4]), dict(obs=OBS[5:], action=ACTIONS[4:10])]
    data = load_demonstrations(episodes, ToyEnv())
    assert (data.ends.tolist(), data.final_observations.tolist()) == ([4, 10], OBS[[4, 11]].tolist())


def test_d4rl_in_hdf5_keeps_its_final_observations():
    with h5py.File("expert.hdf5", "w") as file:
        file.update(STEPS | dict(next_observations=NEXT_OBS, terminals=TERMINATED, timeouts=LAST & ~TERMINATED))
        file["infos/qpos"] = OBS
    assert_three_episodes(data := load_demonstrations("expert.hdf5", ToyEnv()))
    np.testing.assert_array_equal(data.next_observations, NEXT_OBS)


def test_a_blank_last_action_in_rlds_marks_a_final_observation():
    data = loaded(observation=OBS, action=ACTIONS * ~LAST[:, None], is_first=FIRST, is_last=LAST, is_terminal=TERMINATED)
    assert (data.ends.tolist(), np.flatnonzero(data.terminations).tolist()) == ([3, 6, 9], [2])
    np.testing.assert_array_equal(data.final_observations, OBS[LAST])


def test_a_replay_buffer_that_has_wrapped_round():
    env = make_vec_env("Pendulum-v1", 2, env_kwargs=dict(max_episode_steps=4))
    played = []
    model = SAC("MlpPolicy", env, buffer_size=14).learn(20, lambda step, _: played.append(step["actions"]) or True)
    data = load_demonstrations(model.replay_buffer, env)
    assert data.ends.tolist() == [1, 5, 7, 8, 12, 14]
    np.testing.assert_allclose(data.actions, np.concatenate(np.swapaxes(played[3:], 0, 1)), atol=1e-6)


@pytest.mark.parametrize(
    "unknown",
    [dict(over=LAST), dict(trial=STEP // 4), dict(t=STEP % 4), dict(terminations=TERMINATED, hit_time_limit=LAST)],
    ids="+".join,
)
def test_an_array_that_may_mark_episodes_is_never_dropped(unknown):
    with pytest.raises(ValueError, match=f"array {list(unknown)[-1]}, which may mark episodes"):
        loaded(**STEPS, **unknown)
    assert_three_episodes(loaded(**STEPS, **unknown, truncations=LAST))


def test_actions_in_other_units_are_refused_and_unclipped_ones_are_clipped():
    with pytest.raises(ValueError, match="other units"):
        loaded(observations=OBS, actions=ACTIONS + 273)
    assert loaded(observations=OBS, actions=2 * ACTIONS).actions.max() == 1


def test_a_recording_for_minari_recovers_its_environment_with_its_time_limit(monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setitem(
        gym.registry, "ByClass-v0", gym.envs.registration.EnvSpec("ByClass-v0", PendulumEnv, max_episode_steps=20)
    )
    sb3_ext(
        "train",
        "--algo",
        "option_ppo",
        "--env",
        "ByClass-v0",
        "-n",
        1,
        "--eval-freq",
        -1,
        "--hyperparams",
        "n_steps:2",
        "n_envs:1",
    )
    sb3_ext("record", "logs/option_ppo/ByClass-v0_1", "--episodes", 1, "--minari", "pendulum/expert-v0")
    assert minari.load_dataset("pendulum/expert-v0").recover_environment().spec.max_episode_steps == 20


def test_a_recording_under_frame_skip_ends_in_time_outs():
    wrapper = "env_wrapper:[{'rl_zoo3.wrappers.FrameSkip': {'skip': 7}}]"
    sb3_ext(
        "train",
        "--algo",
        "option_ppo",
        "--env",
        "Pendulum-v1",
        "-n",
        1,
        "--eval-freq",
        -1,
        "--hyperparams",
        "n_steps:2",
        "n_envs:1",
        wrapper,
    )
    sb3_ext("record", "logs/option_ppo/Pendulum-v1_1", "--episodes", 2, "--out", "skipped.npz")
    data = load_demonstrations("skipped.npz", gym.make("Pendulum-v1"))
    assert (np.flatnonzero(data.truncations).tolist(), data.terminations.any()) == ([28, 57], False)
