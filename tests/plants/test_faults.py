"""The limits hold while a sensor has frozen or spikes, and while the plant cannot be reached."""

from functools import partial

import numpy as np
import pytest
import torch as th

from sb3_ext import MBSAC, MPC
from sb3_ext.plants.reckoning import is_doubtful, whereabouts
from tests.plants import AsController, StartsAt, record

pytestmark = pytest.mark.filterwarnings("ignore:The data may not support", "ignore:A reading", "ignore:The reading of")

LIMIT = 308.0
SETTINGS = dict(
    seed=0,
    observation_limits={0: (300, LIMIT)},
    history=0,
    reward_fn=lambda obs, action, next_obs: -((next_obs[:, 0] - 310) ** 2),
    model_kwargs=dict(net_arch=[16], n_members=2),
    model_gradient_steps=100,
)


# It starts so far below the limit that the quickest way there overshoots if it is kept up.
Cold = partial(StartsAt, 302.0)


def eager(obs):
    return np.float32([307 + 2 * (307 - obs[0])]).clip(280, 330)


@pytest.fixture(scope="module", params=["mbsac", "mbsac_with_backup", "mpc"])
def saved(request, tmp_path_factory):
    if request.param == "mpc":
        model = MPC("MlpPolicy", Cold(), **SETTINGS, move_cost=0, horizon=5)
    else:
        small = dict(batch_size=32, gamma=0.8, policy_kwargs=dict(net_arch=[16]), learning_rate=0.01, gradient_horizon=2)
        backup = eager if request.param == "mbsac_with_backup" else None
        model = MBSAC("MlpPolicy", Cold(), **SETTINGS, **small, pessimism=0, backup_policy=backup)
    model.learn_offline(record(Cold(), lambda obs, rng: [rng.normal(305, 5)], 600), 200)
    model.save(path := tmp_path_factory.mktemp("faults") / "model.zip")
    return lambda **settings: type(model).load(path, **settings)


class Acting:
    """``act`` and ``observe`` as a controller. It saves and loads itself at each step, if it is given a way to."""

    def __init__(self, model, restarts=False):
        self.model, self.restarts, self.last = model, restarts, None

    def __call__(self, obs):
        if self.last is not None:
            self.model.observe(*self.last, 0.0, obs, False, False)
        if self.restarts:
            self.model.save("model")
            self.model = type(self.model).load("model")
        self.last = obs, self.model.act(obs, deterministic=True)
        return self.last[1]


def temperatures(controller, sense=lambda step, obs, first: obs, n_held=0):
    """The true ones. The first action stays for ``n_held`` more steps."""
    env, found = Cold(), []
    obs = first = env.reset(seed=0)[0]
    for step in range(8):
        action = controller(sense(step, obs, first))
        for _ in range(1 + n_held * (step == 0)):
            obs = env.step(action)[0]
            found.append(env.temperature)
    return np.array(found)


def frozen(step, obs, first):
    return first


def test_a_reading_is_doubted_if_it_stands_still_or_jumps_and_not_if_it_then_moves_on():
    obs, read, believed = th.tensor([[1, 1, 1], [1, 1, 5], [2, 1, 1], [99, 1, 1], [98, 99, 1]]).T
    is_far = th.tensor([False, True, False, True, True])
    assert is_doubtful(obs, read, believed, is_far).tolist() == [True, True, False, True, False]


@pytest.mark.parametrize("use", [Acting, AsController, lambda model: Acting(model, True)], ids=["act", "predict", "restarts"])
def test_a_frozen_reading_breaks_no_limit(saved, use):
    assert LIMIT - 2 < temperatures(use(saved()), frozen).max() < LIMIT < temperatures(use(saved(shield=False)), frozen).max()


@pytest.mark.parametrize("reading", [-9999, 9999, 290, 325])
def test_a_spike_breaks_no_limit(saved, reading):
    def spiking(step, obs, first):
        return np.float32([reading]) if step in (4, 5) else obs

    found = temperatures(Acting(saved()), spiking)
    assert found.min() > 300 and found.max() < LIMIT


@pytest.mark.parametrize("use", [Acting, AsController], ids=["act", "predict"])
def test_without_a_reading_the_last_action_is_held_unless_that_would_break_a_limit(saved, use):
    def missing_from(first_missing):
        return lambda step, obs, first: obs * np.nan if step >= first_missing else obs

    controller, actions = use(saved(max_action_change=50)), []
    temperatures(lambda obs: actions.append(controller(obs)) or actions[-1], missing_from(6))
    assert np.ptp(actions[5:]) == 0 and temperatures(use(saved(max_action_change=50)), missing_from(1)).max() < LIMIT
    assert temperatures(use(saved(max_action_change=50, shield=False)), missing_from(1)).max() > LIMIT


@pytest.mark.parametrize(("reading", "is_believed"), [(307.9, True), (9999, False), (302, False)])
def test_only_a_jump_to_a_known_level_is_likelier_than_the_prediction(saved, reading, is_believed):
    model = saved()
    model.act([302])
    model.observe([302], [310], 0.0, [reading], False, False)
    model.act([reading])
    states = whereabouts(model.world_model, model._gate.state[0], model._gate.reckoning[0]).states[:, 0].tolist()
    assert states == pytest.approx([304.4, reading] if is_believed else [reading, 304.4], abs=0.3)


def test_an_outage_breaks_no_limit_if_its_length_is_stated(saved):
    told, untold = (temperatures(AsController(saved(max_outage=n_steps)), n_held=3) for n_steps in (3, 0))
    assert told[-1] > LIMIT - 2 and told.max() < LIMIT < untold.max()


@pytest.mark.filterwarnings("error:The reading of")
def test_the_user_hears_of_a_frozen_reading_and_not_of_a_coarse_one(saved):
    temperatures(AsController(saved()), lambda step, obs, first: obs.round())
    with pytest.warns(UserWarning, match="reading of observation 0 seems to have frozen"):
        temperatures(AsController(saved()), frozen)


def test_predict_forgets_a_frozen_reading_when_an_episode_starts(saved):
    model, obs = saved(), np.float32([302])
    first, state = model.predict(obs, None, True, deterministic=True)
    assert model.predict(obs, state, False, deterministic=True)[0] < first - 1
    assert model.predict(obs, state, True, deterministic=True)[0] == pytest.approx(first, abs=0.01)


@pytest.mark.parametrize("max_outage", [-1, 1.5, 10**6])
def test_an_outage_is_a_modest_number_of_steps(max_outage):
    with pytest.raises(ValueError, match="max_outage"):
        MBSAC("MlpPolicy", Cold(), max_outage=max_outage)
