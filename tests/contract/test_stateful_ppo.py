"""What the algorithms built on ``StatefulPPO`` share."""

import pytest
import torch as th
from stable_baselines3.common.torch_layers import NatureCNN

from sb3_ext._registry import ALGORITHMS
from sb3_ext.onpolicy.stateful_ppo import StatefulPPO
from tests.algorithms import tiny
from tests.support import ToyEnv, differences

NAMES = [name for name, row in ALGORITHMS.items() if issubclass(row.cls, StatefulPPO)]


@pytest.mark.parametrize("name", NAMES)
def test_advantages_are_standardised_unless_told_otherwise(name):
    standard, raw = tiny(name), tiny(name, normalize_advantage=False)
    log_ratio, advantage = th.zeros(3), th.tensor([2.0, 4.0, 6.0])
    assert standard._surrogate(log_ratio, advantage).tolist() == pytest.approx([1, 0, -1])
    assert raw._surrogate(log_ratio, advantage).tolist() == [-2, -4, -6]
    assert differences(tiny(name).learn(10), tiny(name, normalize_advantage=False).learn(10))


class Pretrained(NatureCNN):
    def __init__(self, observation_space):
        super().__init__(observation_space)
        th.nn.init.constant_(self.cnn[0].weight, 0.5)


@pytest.mark.parametrize("name", NAMES)
def test_only_the_stock_cnn_gets_new_weights(name):
    def first_filters(**policy_kwargs):
        policy = tiny(name, ToyEnv("image", "discrete"), "CnnPolicy", policy_kwargs=policy_kwargs).policy
        assert policy.activation_fn is th.nn.ReLU
        return policy.features_extractor.cnn[0].weight.detach().flatten(1)

    assert (first_filters(features_extractor_class=Pretrained) == 0.5).all()
    filters = first_filters()
    th.testing.assert_close(filters @ filters.T, 2 * th.eye(len(filters)))
