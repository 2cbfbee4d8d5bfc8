"""What the algorithms built on ``StatefulPPO`` share."""

import pytest
import torch as th

from sb3_ext._registry import ALGORITHMS
from sb3_ext.common.stateful_ppo import StatefulPPO
from tests.algorithms import tiny
from tests.support import differences

NAMES = [name for name, row in ALGORITHMS.items() if issubclass(row.cls, StatefulPPO)]


@pytest.mark.parametrize("name", NAMES)
def test_advantages_are_standardised_unless_told_otherwise(name):
    standard, raw = tiny(name), tiny(name, normalize_advantage=False)
    log_ratio, advantage = th.zeros(3), th.tensor([2.0, 4.0, 6.0])
    assert standard._surrogate(log_ratio, advantage).tolist() == pytest.approx([1, 0, -1])
    assert raw._surrogate(log_ratio, advantage).tolist() == [-2, -4, -6]
    assert differences(tiny(name).learn(10), tiny(name, normalize_advantage=False).learn(10))
