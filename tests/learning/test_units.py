"""On-policy agents learn a plant whose observations and actions are temperatures in kelvin."""

import pytest
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext import Feudal, MetricRL, OptionPPO
from tests.plants import PI, AsController, Heater, mean_return


@pytest.mark.parametrize("algorithm", [OptionPPO, Feudal, MetricRL])
def test_a_heater_is_learned_without_wrappers(algorithm, learning_seed):
    settings = dict(n_steps=40, batch_size=320, n_epochs=5, gamma=0.8, learning_rate=3e-3, seed=learning_seed)
    model = algorithm("MlpPolicy", make_vec_env(Heater, 16), **settings).learn(16_000)
    # Holding the heater at 310 K scores about -35, the middle of its range -400, and its lower bound -14,000.
    assert mean_return(AsController(model)) > 3 * mean_return(PI(0, 0))
