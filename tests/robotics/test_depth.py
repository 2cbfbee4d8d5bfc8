from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th

from sb3_ext.envs import underwater_maths
from sb3_ext.robotics import DepthNetwork, PredictedDepth, TrueDepth
from sb3_ext.robotics.depth import losses
from sb3_ext.robotics.depth.training import held_out_errors, train_depth_network
from tests.support import sb3_ext

TASK = "SB3Ext/UnderwaterCamera-v0"


def test_water_dims_red_first():
    seen = underwater_maths.through_water(np.ones((3, 3)), np.array([0, 0.5, 0]), np.array([0, 10, 1000]), 10)
    np.testing.assert_allclose(seen, [[1, 1, 1], [0.05**2.5, 0.525, 0.05**1.1], [0, 0.5, 0]], atol=1e-9)


def test_relative_inverse_depth():
    frames = losses.inverse_depth(th.tensor([[[1.0, 2], [4, th.inf]], [[3, 3], [3, 3]]]))
    assert losses.relative(frames).tolist() == [[[1, 0.5], [0.25, 0]], [[0, 0], [0, 0]]]
    assert losses.depth_error(7 * frames + 2, frames) == pytest.approx(0, abs=1e-6)
    assert losses.depth_error(frames[:1], frames[1:]) == 1.75 / 4


def test_visibility_is_random_and_observed_and_there_is_no_depth():
    env = gym.make(TASK)
    seen = [env.reset(seed=seed)[0] for seed in range(20)]
    assert sorted(seen[0]) == ["action", "camera", "goal", "sonar", "visibility"]
    visibilities = np.exp([obs["visibility"][-1, 0] for obs in seen])
    assert visibilities.min() < 6 and visibilities.max() > 20


def test_murk_hides_the_scene():
    clear, murky = (gym.make(TASK, visibility=metres).reset(seed=0)[0]["camera"].std((0, 1)).mean() for metres in (39, 3))
    assert clear > 3 * murky


@pytest.mark.parametrize(
    "form", [np.asarray, lambda depth: th.tensor(depth)[None, None], lambda depth: depth[:, ::-1][:, ::-1]]
)
def test_any_function_of_the_image_plugs_in(form):
    def brightness(image):
        assert image.shape == (16, 32, 3) and image.dtype == np.uint8
        return form(5 + 100 * image.mean(2).repeat(3, 0).repeat(3, 1))

    raw, env = gym.make(TASK), PredictedDepth(gym.make(TASK), brightness, size=(4, 8), history=2)
    images = [raw.reset(seed=0)[0]["camera"], raw.step(np.ones(2))[0]["camera"]]
    first, second = env.reset(seed=0)[0], env.step(np.ones(2))[0]
    expected = losses.relative(th.tensor(np.reshape(images, (2, 4, 4, 8, 4, 3)).mean((2, 4, 5))))
    assert env.observation_space.contains(second)
    np.testing.assert_allclose(second["depth"], expected, atol=1e-4)
    np.testing.assert_allclose(env.reset(seed=0)[0]["depth"], first["depth"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(depth_fn=lambda image: image), r"got the shape \(16, 32, 3\)"),
        (dict(depth_fn=lambda image: np.full((2, 2), np.nan)), "returned NaN"),
        (dict(depth_fn="no.such.function"), "cannot be imported"),
        (dict(key="camra"), "Did you mean 'camera'"),
        (dict(size=8), "size must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        PredictedDepth(gym.make(TASK), **arguments).reset()


def test_the_shipped_network_sees_what_true_depth_shows():
    error, blind = held_out_errors(DepthNetwork.load(), [10.8], seed=123)[10.8]
    assert error < blind / 3
    predicted, true = (
        wrapper(gym.make(TASK, visibility=39)).reset(seed=0)[0]["depth"] for wrapper in (PredictedDepth, TrueDepth)
    )
    assert np.corrcoef(predicted.ravel(), true.ravel())[0, 1] > 0.8


def test_training_learns():
    error, blind = held_out_errors(train_depth_network(100), [39], seed=123)[39]
    assert error < 0.75 * blind


def test_the_command_writes_a_file_for_the_wrapper(capsys):
    sb3_ext("train-depth", "--out", "nets/depth.npz", "--steps", 1)
    assert "10.8 m" in capsys.readouterr().out
    own, shipped = (PredictedDepth(gym.make(TASK), path).reset(seed=0)[0]["depth"] for path in ("nets/depth.npz", None))
    assert not np.allclose(own, shipped)


def test_bad_files():
    np.savez("newer.npz", sb3_ext_format=2)
    np.savez("pickled.npz", sb3_ext_format=np.array({}))
    np.savez_compressed("huge.npz", sb3_ext_format=np.zeros(2_000_000))
    Path("text.npz").write_text("no")
    for name, message in dict(
        newer="upgrade sb3-ext", pickled="not a network", huge="too large", text="not a network"
    ).items():
        with pytest.raises(ValueError, match=message):
            DepthNetwork.load(f"{name}.npz")
