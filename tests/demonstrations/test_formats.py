import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from sb3_ext.demonstrations import formats, load_demonstrations
from tests.algorithms import random_demonstrations
from tests.support import ToyEnv

# Two episodes: one terminates after 2 steps, and one times out after 3.
SEEN = np.arange(7 * 4, dtype=np.float32).reshape(7, 4) / 100
STEPS = SEEN[[0, 1, 3, 4, 5]]
ACTIONS = np.array([0, 1, 1, 0, 1])
FLAT = dict(observations=SEEN, actions=ACTIONS, terminations=np.arange(5) == 1, truncations=np.arange(5) == 4)
IMITATION = dict(obs=SEEN, acts=ACTIONS, rews=np.ones(5), terminal=[True, True], indices=[2])


class Bomb:
    def __reduce__(self):
        return Path("unpickled").touch, ()


def load(source, env=None):
    return load_demonstrations(source, env or gym.make("CartPole-v1", max_episode_steps=3))


def saved(**fields):
    np.savez_compressed("demos.npz", **fields)
    return "demos.npz"


def hugging_face(**columns):
    import datasets

    rows = dict(obs=[SEEN[:3], SEEN[3:]], acts=[ACTIONS[:2], ACTIONS[2:]], terminal=[True, True], infos=[["{"], ["}"]])
    datasets.Dataset.from_dict(rows | columns).save_to_disk("folder")
    return "folder"


def minari_id():
    pytest.importorskip("minari")
    env = gym.make("CartPole-v1")
    load(IMITATION).save_minari("test/cart-v0", env.observation_space, env.action_space, env.spec)
    return "test/cart-v0"


def minari_dataset():
    minari = pytest.importorskip("minari")

    return minari.load_dataset(minari_id())


SOURCES = {
    "arrays": lambda: FLAT,
    "flat file": lambda: saved(**FLAT),
    "Path": lambda: Path(saved(**FLAT)),
    "open file": lambda: np.load(saved(**IMITATION, infos=np.array([Bomb()]))),
    "imitation": lambda: saved(**IMITATION, infos=np.array([Bomb()])),
    "hugging face": hugging_face,
    "minari id": minari_id,
    "minari folder": lambda: f"minari/{minari_id()}",
    "minari dataset": minari_dataset,
    "our own object": lambda: load(FLAT),
    "float64": lambda: {name: array.astype(float) for name, array in FLAT.items()},
    "lists": lambda: {name: array.tolist() for name, array in FLAT.items()},
    "columns": lambda: {name: array.reshape(len(array), -1) for name, array in FLAT.items()},
    "no final observations": lambda: FLAT | dict(observations=STEPS),
    "no last flag": lambda: FLAT | dict(truncations=None),
    "both flags": lambda: FLAT | dict(truncations=[0, 1, 0, 0, 1]),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_format_gives_the_same(source):
    data = load(SOURCES[source]())
    np.testing.assert_array_equal(data.observations, STEPS, strict=True)
    np.testing.assert_array_equal(data.actions, ACTIONS, strict=True)
    assert data.terminations.tolist() == [False, True, False, False, False]
    assert data.truncations.tolist() == [False, False, False, False, True]
    assert data.ages.tolist() == [0, 1, 0, 1, 2]
    np.testing.assert_array_equal(data.final_observations, None if source == "no final observations" else SEEN[[2, 6]])
    assert not Path("unpickled").exists()


def test_box_actions_are_reshaped_and_clipped():
    data = load(dict(observations=np.zeros((3, 3)), actions=[-5, 1]), gym.make("Pendulum-v1"))
    assert data.actions.tolist() == [[-2], [1]]


def test_dict_and_image_observations_survive_both_stores():
    env = ToyEnv("dict_with_image", "multi_discrete")
    fields = random_demonstrations(env, 10) | dict(
        observations=random_demonstrations(env, 11)["observations"], rewards=[0] * 10
    )
    load(fields, env).save("demos.npz")
    pytest.importorskip("minari")
    load(fields, env).save_minari("toy-v0", env.observation_space, env.action_space)
    step_by_step = [dict(a=a, b=b) for a, b in zip(*fields["observations"].values(), strict=True)]
    for source in ("demos.npz", "toy-v0", fields | dict(observations=step_by_step)):
        for key, part in load(source, env).observations.items():
            np.testing.assert_array_equal(part, fields["observations"][key][:10], strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(observations=SEEN[:, :3]), r"observations has shape \(7, 3\), but this environment needs \(7, 4\)"),
        (dict(observations=SEEN[:6]), r"shape \(6, 4\), but 5 actions in 2 episodes need \(5, 4\), or \(7, 4\)"),
        (dict(observations=np.where(SEEN[2, 1] == SEEN, np.nan, SEEN)), "observations has nan at step 2"),
        (dict(observations=SEEN + np.array([0, 1e300, 0, 0])), r"observations has 1e\+300 at step 0"),
        (dict(observations=SEEN + 9), "100% of observations lie outside"),
        (dict(observations=np.zeros((0, 4))), "observations is empty"),
        (dict(observations=np.array([Bomb()])), "observations is damaged, or holds pickled objects"),
        (dict(observations=None, pictures=SEEN), "no observations, only actions, .*pictures"),
        (dict(actions=ACTIONS + 1), r"actions has 2 at step 1, which is not in Discrete\(2\)"),
        (dict(actions=ACTIONS / 2), "actions has 0.5 at step 1"),
        (dict(actions=np.eye(2)[ACTIONS]), r"actions has shape \(5, 2\), but this environment needs \(5,\)"),
        (dict(actions=list("lrrlr")), "actions must hold numbers"),
        (dict(terminations=[0, 1]), r"terminations has shape \(2,\), but actions has shape \(5,\)"),
        (dict(terminations=None, truncations=None, dones=[0, 1, 0, 2, 1]), "dones must hold a 0 or a 1"),
        (dict(env_id="Acrobot-v1"), "recorded on Acrobot-v1, not CartPole-v1"),
        (dict(sb3_ext_format=2), "upgrade sb3-ext"),
        (IMITATION | dict(indices=[9]), "episode 1 has no steps"),
        (IMITATION | dict(terminal=[True]), r"terminal has shape \(1,\)"),
    ],
)
def test_bad_data_is_refused_by_name(change, message):
    with pytest.raises(ValueError, match=rf"^demos\.npz: .*{message}"):
        load(saved(**{name: value for name, value in (FLAT | change).items() if value is not None}))
    assert not Path("unpickled").exists()


def test_another_version_of_the_environment_will_do():
    assert len(load(FLAT | dict(env_id="CartPole-v0"))) == 5


@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize(("source", "pattern"), [("flat file", "*.npz"), ("hugging face", "*.arrow"), ("minari id", "*.hdf5")])
def test_a_cut_off_file_is_refused(source, pattern, share):
    name, [file] = SOURCES[source](), Path().rglob(pattern)
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises(ValueError, match=f"^{name}: .*cut off"):
        load(name)


@pytest.mark.parametrize("source", ["flat file", "hugging face", "minari id"])
def test_the_size_limit_is_checked_before_anything_is_read(source, monkeypatch):
    name = SOURCES[source]()
    monkeypatch.setattr(formats, "MAX_BYTES", 100)
    monkeypatch.setattr(zipfile.ZipFile, "open", None)
    monkeypatch.setattr(formats, "_joined", None)
    with pytest.raises(ValueError, match="the limit is"):
        load(name)


def test_what_is_missing_is_named(monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"nothing\.npz"):
        load("nothing.npz")
    pytest.importorskip("minari")
    with pytest.raises(FileNotFoundError, match="minari download some/thing-v0"):
        load("some/thing-v0")
    with pytest.raises(ValueError, match="Did you mean 'shipped:Pendulum-v1'"):
        load("shipped:Pendulum")
    with pytest.raises(ValueError, match="neither a Minari dataset nor"):
        load(".")
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(ImportError, match=r"sb3-ext\[minari\]"):
        load("some/thing-v0")
