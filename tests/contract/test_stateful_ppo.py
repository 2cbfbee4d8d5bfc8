"""What the algorithms built on ``StatefulPPO`` share."""

import pytest
import torch as th
from stable_baselines3.common.torch_layers import NatureCNN

from sb3_ext._registry import ALGORITHMS
from sb3_ext.common.yaml_files import read_mapping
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


@pytest.mark.parametrize("name", ["option_ppo", "feudal"])
def test_small_advantages_after_large_ones_slow_learning_down(name):
    model = tiny(name, settling_threshold=0.5, learning_rate=0.01).learn(0)
    assert [model._step_scale(th.tensor([-1.0, 1]) * deviation) for deviation in (12, 5, 1)] == pytest.approx([1, 1, 1 / 3])
    model._mean_deviation = 1e6
    rate = model.learn(10).policy.optimizer.param_groups[0]["lr"]
    assert rate == pytest.approx(0.01 * model.logger.name_to_value["train/step_scale"]) and rate < 1e-5


@pytest.mark.parametrize("name", ["option_ppo", "feudal"])
def test_an_update_ends_once_the_policy_has_moved_too_far(name):
    limited, free = (tiny(name, n_epochs=6, learning_rate=0.05, target_kl=limit).learn(10) for limit in (1e-9, None))
    steps = [int(next(iter(model.policy.optimizer.state.values()))["step"]) for model in (limited, free)]
    assert steps == [1, 6]


@pytest.mark.parametrize("name", ["feudal", "option_ppo", "option_critic"])
def test_the_entries_only_describe_their_tasks(name):
    entries = read_mapping(ALGORITHMS[name].hyperparams)
    default = entries["default"]
    differing = {key for entry in entries.values() for key in entry | default if entry.get(key) != default.get(key)}
    assert differing <= {"n_timesteps", "horizon", "n_options", "gamma", "manager_gamma", "normalize", "policy", "env_wrapper"}
