import math

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_ext.common import losses
from sb3_ext.onpolicy.recurrence import advance, lasting_lstm, unroll, with_start_flag


def test_advantages_stop_at_an_episodes_end():
    rewards, values, next_values = th.tensor([[1.0, 2, 100], [4, 6, 0], [6, 8, 0]])[..., None]
    estimates = losses.advantages(rewards, values, next_values, th.tensor([[False], [True], [False]]), 0.5, 0.5)
    assert estimates.flatten().tolist() == [0, 0, 100]
    estimates = losses.advantages(rewards, values, next_values, th.zeros(3, 1, dtype=th.bool), 0.5, 0.5)
    assert estimates.flatten().tolist() == [6.25, 25, 100]


def test_advantages_equal_sb3s():
    rewards, values, dones = th.randn(20, 3), th.randn(21, 3), th.rand(20, 3) < 0.2
    buffer = RolloutBuffer(20, spaces.Discrete(2), spaces.Discrete(2), gae_lambda=0.8, gamma=0.9, n_envs=3)
    buffer.rewards[:], buffer.values[:], buffer.episode_starts[1:] = rewards, values[:-1], dones[:-1]
    buffer.compute_returns_and_advantage(values[-1], dones[-1].numpy())
    ours = losses.advantages(rewards, values[:-1], values[1:] * ~dones, dones, 0.9, 0.8)
    np.testing.assert_allclose(ours, buffer.advantages, atol=1e-5)


def test_clipping_is_pessimistic():
    log_ratio, advantage = th.tensor([2, 2, 0.5, 0.5]).log(), th.tensor([1.0, -1, 1, -1])
    assert losses.clipped_surrogate(log_ratio, advantage, 0.2).tolist() == pytest.approx([-1.2, 2, -0.5, 0.8])
    assert losses.approximate_kl(log_ratio[:1]).item() == pytest.approx(1 - math.log(2))


@pytest.mark.parametrize("dilation", [1, 3, 12])
def test_unroll_equals_stepping_with_a_clock_for_each_environment(dilation):
    lstm, inputs, (hidden, cell) = th.nn.LSTM(2, 4), th.randn(11, 3, 2), th.randn(2, dilation, 3, 4)
    ages = th.tensor([list(range(20, 31)), [1, 2, 3, 4, 5, 0, 1, 2, 3, 0, 0], [0, 1, 0, 1, 2, 3, 4, 5, 6, 7, 8]]).T
    outputs = unroll(lstm, inputs, ages, hidden, cell)
    for env in range(3):
        states = [(h[env, None], c[env, None]) for h, c in zip(hidden, cell, strict=True)]
        for step in range(11):
            earlier = states[-dilation] if ages[step, env] >= dilation else th.zeros(2, 1, 4)
            states.append(advance(lstm, inputs[step, env, None], *earlier))
            th.testing.assert_close(outputs[step, env], states[-1][0][0])


def test_an_untrained_lasting_lstm_holds_an_episodes_first_input_for_a_thousand_steps():
    th.manual_seed(0)
    inputs, ages = th.randn(1000, 1, 4).repeat(1, 2, 1), th.arange(1000)[:, None].expand(-1, 2)
    inputs[0] = th.tensor([[1.0], [-1.0]])

    def gap(longest):
        return lasting_lstm(4, 16, longest)(with_start_flag(inputs, ages))[0][-1].diff(dim=0).abs().max()

    assert gap(10_000) > 0.1 and gap(2) < 1e-6
