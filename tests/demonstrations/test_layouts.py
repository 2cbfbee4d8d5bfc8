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


def steps_of(data):
    """The known steps, as sorted rows of numbers."""
    steps = np.c_[data.observations, data.actions, data.next_observations, data.terminations][data.has_outcome]
    return sorted(steps.tolist())


TRANSITIONS = STEPS | dict(next_observations=NEXT_OBS, terminals=TERMINATED, timeouts=LAST & ~TERMINATED)
REORDERED = {
    "shuffled": lambda array: array[np.random.default_rng(0).permutation(12)],
    "environments in turn": lambda array: array[STEP.reshape(3, 4).T.ravel()],
    "steps first": lambda array: array.reshape(3, 4, *array.shape[1:]).swapaxes(0, 1),
}


@pytest.mark.parametrize("order", REORDERED)
@pytest.mark.parametrize("left_out", [None, "timeouts", "terminals"])
def test_given_next_observations_are_believed_in_any_order(order, left_out):
    data = loaded(**{name: REORDERED[order](array) for name, array in TRANSITIONS.items() if name != left_out})
    assert steps_of(data) == sorted(np.c_[OBS, ACTIONS, NEXT_OBS, TERMINATED & (left_out != "terminals")].tolist())


def test_late_flags_and_a_second_call_of_learn_make_up_no_step():
    late = loaded(**TRANSITIONS | dict(timeouts=STEP == 8))
    np.testing.assert_array_equal(late.next_observations, NEXT_OBS)
    buffer = SAC("MlpPolicy", "Pendulum-v1", buffer_size=9, policy_kwargs=dict(net_arch=[])).learn(3).learn(3).replay_buffer
    data = load_demonstrations(buffer, gym.make("Pendulum-v1"))
    assert (data.ends.tolist(), data.next_observations.tolist()) == ([3, 6], buffer.next_observations[:6, 0].tolist())


def test_layouts_that_could_be_read_two_ways_are_refused():
    shuffled = {name: REORDERED["shuffled"](array) for name, array in (STEPS | dict(next_obs=NEXT_OBS, done=LAST)).items()}
    padded = {name: (array * ~LAST[:, None]).reshape(3, 4, -1) for name, array in STEPS.items()}
    for arrays, message in [
        (shuffled, "dones may be terminations or time-outs"),
        ({name: REORDERED["steps first"](array) for name, array in STEPS.items()}, r"\(steps, environments, ...\)"),
        (padded, "rows of zeros, which may be padding"),
        (STEPS | dict(mask=~LAST), "mask hides rows that are not blank"),
        (dict(observations=OBS, actions=ACTIONS * ~(FIRST | LAST)[:, None], is_first=FIRST), "both blank"),
    ]:
        with pytest.raises(ValueError, match=message), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            loaded(gym.wrappers.TimeLimit(ToyEnv(), 9), **arrays)


@pytest.mark.parametrize("by_episode", [False, True])
@pytest.mark.parametrize(("no_action", "no_reward"), [(LAST, LAST), (FIRST, FIRST), (LAST, FIRST)], ids=["RLDS", "v2", "v3"])
@pytest.mark.parametrize("kind", ["box", "discrete"])
def test_a_row_for_each_observation_as_in_rlds_and_dreamer(kind, no_action, no_reward, by_episode):
    actions = ACTIONS if kind == "box" else 1 + STEP % 2
    rows = dict(observation=OBS, action=(actions.T * ~no_action).T, reward=(STEP + 1) * ~no_reward)
    rows |= dict(is_first=FIRST, is_last=LAST, is_terminal=TERMINATED, discount=1.0 * ~TERMINATED)
    episodes = [{name: array[first : first + 4] for name, array in rows.items()} for first in (0, 4, 8)]
    data = load_demonstrations(episodes if by_episode else rows, ToyEnv("box", kind))
    assert (data.ends.tolist(), np.flatnonzero(data.terminations).tolist()) == ([3, 6, 9], [2])
    np.testing.assert_array_equal(np.c_[data.observations, data.next_observations], np.c_[OBS[~LAST], OBS[~FIRST]])
    np.testing.assert_array_equal(np.c_[data.actions, data.rewards], np.c_[actions[~no_action], (STEP + 1)[~no_reward]])


@pytest.mark.filterwarnings("ignore:The demonstrations mark")
@pytest.mark.parametrize("how", ["mask", "flat mask", "lengths", "zeros after a flag", "repeats after a flag", "NaN"])
def test_padding_is_no_step(how):
    def padded(array):
        fill = dict(mode="edge") if "repeats" in how else dict(constant_values=np.nan if how == "NaN" else 0)
        rows = [np.pad(part, [(0, 7 - len(part)), (0, 0)], **fill) for part in np.split(array, [5, 7])]
        return np.concatenate(rows) if "flat" in how else np.stack(rows)

    arrays = {name: padded(array) for name, array in STEPS.items()}
    if "mask" in how:
        arrays["mask"] = padded(np.ones((12, 1), bool))
    elif "flag" in how:
        arrays["terminations"] = padded(np.isin(STEP, [4, 6, 11])[:, None])
    elif how == "lengths":
        arrays["lengths"] = [5, 2, 5]
    data = loaded(**arrays)
    assert (data.ends.tolist(), data.observations.tolist()) == ([5, 7, 12], OBS.tolist())


@pytest.mark.filterwarnings("ignore:The demonstrations mark")
def test_a_first_episode_of_one_step():
    arrays = {name: np.split(array, [1, 6]) for name, array in STEPS.items()}
    for source in (arrays, [dict(zip(arrays, episode, strict=True)) for episode in zip(*arrays.values(), strict=True)]):
        assert load_demonstrations(source, ToyEnv()).ends.tolist() == [1, 6, 12]


def test_an_error_names_only_the_first_few_arrays():
    with pytest.raises(ValueError, match=r"no observations, only obs_0, .*obs_11 and 88 more\.$"):
        load_demonstrations({f"obs_{episode}": OBS for episode in range(100)}, ToyEnv())


def test_several_sets_keep_their_own_episodes_and_outcomes():
    whole, cut = loaded(**TRANSITIONS), loaded(**STEPS, terminations=TERMINATED, truncations=LAST)
    whole.save("sets/monday.npz")
    cut.save("sets/tuesday.npz")
    for source in ("sets", ["sets/monday.npz", cut], (TRANSITIONS, cut.fields()), [np.load("sets/monday.npz"), [cut]]):
        load_demonstrations(source, ToyEnv()).save("both.npz")
        data = load_demonstrations("both.npz", ToyEnv())
        assert (data.ends.tolist(), steps_of(data)) == ([4, 8, 12, 16, 20, 24], sorted(steps_of(whole) + steps_of(cut)))
    for other, message in ((dict(observations=OBS), "no actions"), (STEPS | dict(actions=OBS), "actions has shape")):
        with pytest.raises(ValueError, match=rf"^demonstrations\[1\]: .*{message}"):
            load_demonstrations([whole, other], ToyEnv())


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


@pytest.mark.parametrize("unknown", [STEP // 6, np.repeat(["left", "right"], 6), STEP % 2])
def test_marks_do_not_excuse_an_array_that_changes_within_an_episode(unknown):
    with pytest.raises(ValueError, match="array arm, which may mark episodes"):
        loaded(**STEPS, truncations=STEP == 11, arm=unknown, log_probs=OBS[:, 0])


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
