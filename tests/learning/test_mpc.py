import gymnasium as gym
import numpy as np

from sb3_ext import MPC
from sb3_ext.demonstrations import Demonstrations
from sb3_ext.envs import building


def test_the_building_is_heated_ahead_of_the_peak_and_stays_in_its_band(learning_seed):
    data = Demonstrations.from_table(building.pi_logs(seed=learning_seed), building.OBSERVATIONS, building.ACTIONS)
    settings = dict(reward_fn=building.reward, exogenous=[1, 2, 3, 4, 5, 6], observation_limits={0: building.COMFORT})
    model = MPC("MlpPolicy", env := gym.make("SB3Ext/Building-v0"), seed=learning_seed, **settings).learn_offline(data)
    obs, state, rooms, heats = env.reset(seed=0)[0], None, [], []
    for hour in range(72):
        action, state = model.predict(obs, state, hour == 0, future=building.known_future(obs))
        obs = env.step(action)[0]
        rooms.append(obs[0])
        heats.append(action.item())
    assert 20 < min(rooms) < max(rooms) < 24
    # A thermostat pays about 0.21 for a kWh, and the night's price is 0.1.
    assert np.average(np.tile(building.TARIFF, 3), weights=heats) < 0.13
