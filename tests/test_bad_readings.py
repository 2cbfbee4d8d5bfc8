"""One bad reading, in demonstrations and in each algorithm that keeps scales by itself."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Box

from sb3_ext import BC, DAC, GAIL, Feudal, MetricRL, OptionCritic, OptionPPO
from sb3_ext.common.spaces import SpacesOnly
from sb3_ext.demonstrations import load_demonstrations
from sb3_ext.onpolicy.units import ScaledFlatten

LEVELS = np.float32(300 + np.sin(np.arange(61)))[:, None]
UNBOUNDED, VALVE = Box(-np.inf, np.inf, (1,)), Box(0, 10, (1,))


def logs(shift=0.0, **faults):
    """60 steps and a final observation. A fault is the steps of an array and their value."""
    arrays = dict(observations=LEVELS + shift, actions=np.full((60, 1), 5.0), rewards=np.zeros(60))
    for name, (steps, value) in faults.items():
        arrays[name][steps] = value
    return arrays


@pytest.mark.parametrize(
    ("space", "fault", "lost", "place"),
    [
        (UNBOUNDED, dict(observations=(20, 5000)), [19, 20], "5000 in column 0: step 20"),
        (UNBOUNDED, dict(observations=(60, 0)), [59], "step 59"),
        (UNBOUNDED, dict(observations=(slice(20, 30), -9999)), range(19, 30), "steps 20 to 29"),
        (Box(0, 400, (1,)), dict(observations=(slice(20, 26), 900)), range(19, 26), "steps 20 to 25"),
        (UNBOUNDED, dict(actions=(20, -9999)), [20], "actions, such as -9999"),
        (UNBOUNDED, dict(rewards=(20, -9999)), [20], "rewards, such as -9999"),
    ],
)
def test_demonstrations_are_split_at_a_bad_reading(space, fault, lost, place):
    with pytest.warns(UserWarning, match=place):
        data = load_demonstrations(logs(**fault), SpacesOnly(space, VALVE), exact_actions=True)
    pairs = np.c_[data.observations, data.next_observations][data.has_outcome]
    np.testing.assert_array_equal(pairs, np.delete(np.c_[LEVELS[:-1], LEVELS[1:]], lost, 0))
    assert place in data.summary and not data.terminations.any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("space", "fault"),
    [
        (Box(0, 400, (1,)), dict(observations=(20, 0))),
        (UNBOUNDED, dict(observations=(slice(55, 61), 5000))),
        (UNBOUNDED, dict(rewards=(20, 5000))),
        (Box(299, 301, (1,)), dict(observations=([20, 21, 22], [[302], [305], [302]]))),
    ],
    ids=["within bounds", "lasting", "a rare reward", "overstepped bounds"],
)
def test_what_may_be_real_is_kept(space, fault):
    assert load_demonstrations(logs(**fault), SpacesOnly(space, VALVE)).has_outcome.sum() == 60


class Plant(SpacesOnly):
    """Its level waves about 300, and its reward about 0. ``fault`` turns the step's number into an offset for each."""

    def __init__(self, fault=lambda step: (0, 0), space=UNBOUNDED):
        super().__init__(space, VALVE)
        self.fault, self.n_steps = fault, 0

    def reset(self, **_):
        return LEVELS[0], {}

    def step(self, action):
        self.n_steps += 1
        level, reward = np.sin(self.n_steps) + np.array(self.fault(self.n_steps))
        return np.float32([300 + level]), reward, False, False, {}


def agent(algorithm, env, **settings):
    own = {
        BC: dict(batch_size=4),
        DAC: dict(learning_starts=20, batch_size=4, pretrain_steps=0, train_freq=30, gradient_steps=1, torch_compile=False),
        GAIL: dict(n_steps=30, batch_size=30, n_epochs=1, pretrain_steps=0, discriminator_steps=1),
        MetricRL: dict(n_steps=30, batch_size=30, n_epochs=1, critic_epochs=1, n_experts=3, n_proposals=2),
    }.get(algorithm, dict(n_steps=30, batch_size=30, n_epochs=1))
    return algorithm("MlpPolicy", env, policy_kwargs=dict(net_arch=[4]), seed=0, **own | settings)


def scales(model):
    """The level's shift and scale, from each part that keeps them."""
    found = [(part.shift, part.scale) for part in model.policy.modules() if isinstance(part, ScaledFlatten)]
    if isinstance(model, DAC):
        found.append((model.policy.obs_scaler.mean, model.policy.obs_scaler.std))
    if isinstance(model, DAC | GAIL):
        found.append((model.discriminator.mean, model.discriminator.std))
    return np.array([[th.ravel(each)[0].item() for each in pair] for pair in found])


def assert_near(model, level):
    shifts, deviations = scales(model).T
    assert np.abs(shifts - level).max() < 0.5 and np.abs(deviations - 0.7).max() < 0.2


@pytest.mark.parametrize("algorithm", [OptionPPO, Feudal, MetricRL, GAIL, DAC, BC])
def test_a_spike_is_reported_and_does_not_set_the_scales(algorithm):
    plant = Plant(lambda step: (9000 * (step == 7), 0), Box(0, 1e4, (1,)))
    given = dict(demonstrations=logs(observations=(7, 9300))) if algorithm in (GAIL, DAC, BC) else {}
    with pytest.warns(UserWarning, match=r"A reading of 930\d"):
        assert_near(agent(algorithm, plant, **given).learn(30), 300)


def test_option_critic_scales_its_observations_and_its_targets():
    plant = gym.wrappers.DiscretizeAction(Plant(), 2)
    model = OptionCritic("MlpPolicy", plant, learning_starts=0, train_freq=30).learn(30)
    assert len(scales(model)) == 2
    assert_near(model, 300)


@pytest.mark.parametrize("algorithm", [OptionPPO, MetricRL])
def test_a_lasting_move_is_followed_there_and_back_and_a_spike_is_not(algorithm):
    model = agent(algorithm, Plant(lambda step: (9000 * (step == 40) + 200 * (65 < step < 95), 0)))
    for message, n_steps, level in (("A reading of 930", 60, 300), ("moved", 30, 500), ("moved", 30, 300)):
        with pytest.warns(UserWarning, match=message):
            assert_near(model.learn(n_steps, reset_num_timesteps=False), level)


@pytest.mark.filterwarnings("ignore:A reading of 930")
@pytest.mark.parametrize("step", [7, 40])
def test_a_spike_does_not_widen_the_reach_of_metricrls_rules(step):
    model = agent(MetricRL, Plant(lambda now: (9000 * (now == step), 0))).learn(90)
    assert model.policy.distance_scale.item() == pytest.approx(0.7, abs=0.2)


@pytest.mark.parametrize("algorithm", [GAIL, DAC, BC])
def test_an_imitator_follows_new_demonstrations_to_their_range(algorithm):
    model = agent(algorithm, Plant(lambda step: (200 * (step > 30), 0)), demonstrations=[logs()]).learn(30)
    model.demonstrations[0] = logs(200)
    with pytest.warns(UserWarning, match="moved"):
        model.learn(30, reset_num_timesteps=False)
    shifts, deviations = scales(model).T
    assert (np.abs(500 - shifts) < 2 * deviations).all()


@pytest.mark.parametrize("spike_at", [7, 37])
def test_a_spike_in_the_reward_does_not_slow_learning_for_good(spike_at):
    with pytest.warns(UserWarning, match="of the rewards"):
        model = agent(OptionPPO, Plant(lambda step: (0, 9999 * (step == spike_at)))).learn(90)
    assert model.logger.name_to_value["train/step_scale"] == 1
