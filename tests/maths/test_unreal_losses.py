import pytest
import torch as th

from sb3_ext.unreal import losses


def test_pixel_changes():
    frames = th.zeros(3, 1, 2, 2, 5, dtype=th.uint8)
    frames[1, 0, 0, 0, 0] = 255  # One of a cell's 4 pixels, in one of 2 channels, on and then off.
    frames[2, 0, :, :, 2:4] = 51
    frames[1, 0, :, :, 4] = 255  # Beyond the last whole cell.
    th.testing.assert_close(losses.pixel_changes(frames, 2), th.tensor([[0.125, 0], [0.125, 0.2]]).view(2, 1, 1, 2))


def test_sequence_returns():
    rewards, values = th.tensor([1.0, 2, 4])[:, None].expand(3, 3), th.tensor([10.0, 20, 30, 40])[:, None].expand(4, 3)
    # By column: no ending, a termination at the second step, and a time-out there.
    dones, terminations = th.zeros(2, 3, 3, dtype=th.bool)
    dones[1, 1:] = terminations[1, 1] = True
    assert losses.sequence_returns(rewards, values, dones, terminations, 0.5).T.tolist() == [
        [8, 14, 24],
        [2, 2, 24],
        [11, 20, 24],
    ]


def test_reward_classes():
    assert losses.reward_classes(th.tensor([-0.1, 0, 7])).tolist() == [0, 1, 2]


def test_rewarding_steps_get_half_the_weight():
    assert losses.skewed_weights(th.tensor([0.0, 0, 3, 0, 0, -1])).tolist() == pytest.approx(
        [0.25, 0.25, 0.5, 0.25, 0.25, 0.5]
    )
    assert losses.skewed_weights(th.zeros(2)).tolist() == [0.5, 0.5]


def test_frames_stay_inside_the_episode_and_the_buffer():
    steps, ages = th.tensor([7, 7, 7, 1]), th.tensor([9, 1, 0, 9])
    assert losses.frame_steps(steps, ages).tolist() == [[5, 6, 7], [6, 6, 7], [7, 7, 7], [0, 0, 1]]
