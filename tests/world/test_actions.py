"""Choices, whole numbers, and the limit on an action's change."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import NormalActionNoise

from sb3_ext import HMBSAC
from sb3_ext.common.spaces import stack
from sb3_ext.world.actions import make_actions
from tests.algorithms import tiny
from tests.hmbsac.test_imagination import one_step

pytestmark = pytest.mark.filterwarnings("ignore:The data may not support")

SPACES = {
    "discrete": spaces.Discrete(3, start=-1),
    "multi": spaces.MultiDiscrete([2, 3], start=[0, -1]),
    "binary": spaces.MultiBinary(2),
    "whole": spaces.Box(-1, 2, (1,), np.int64),
}


class Stepper(gym.Env):
    """The sum of its action moves a position, which should be 0 and starts at 3 or -3."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, space):
        self.action_space, self.seen = space, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.age = self.np_random.choice([-3.0, 3.0]), 0
        return np.float32([self.position]), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.seen.append(action)
        self.position, self.age = self.position + 0.5 * (np.sum(action) - 0.4), self.age + 1
        return np.float32([self.position]), -abs(self.position), False, self.age >= 5, {}


@pytest.mark.parametrize("name", SPACES)
def test_every_action_comes_back_from_its_vector(name):
    policy = tiny("mbsac", Stepper(SPACES[name])).policy
    actions = stack([SPACES[name].sample() for _ in range(50)])
    vectors = policy.to_vectors(actions)
    assert np.array_equal(policy.to_stored(vectors), actions) and th.allclose(policy.actions.nearest(vectors), vectors)
    assert policy.actions.to_env(vectors).tolist() == actions.reshape(50, -1).tolist()


def test_choices_are_drawn_by_their_probabilities_and_have_their_gradient():
    actions, logits = make_actions(SPACES["multi"], None, "cpu"), th.tensor([0.2, 0.8, 0.1, 0.3, 0.6]).log().requires_grad_()
    vectors, log_prob = actions.sample(logits.expand(20_000, -1), None, actions.noise(th.randn(20_000, 5)))
    assert vectors.unique().tolist() == [0, 1] and vectors.mean(0).tolist() == pytest.approx(logits.exp().tolist(), abs=0.012)
    assert log_prob[0].item() == pytest.approx((logits.exp() * logits).sum().item())
    assert th.autograd.grad(vectors[0, 0], logits)[0].tolist() == pytest.approx([0.16, -0.16, 0, 0, 0])


@pytest.mark.parametrize("name", SPACES)
def test_each_kind_is_learned_forecast_and_taken_in_the_users_own_loop(name):
    env = Stepper(SPACES[name])
    settings = dict(learning_starts=98, gradient_steps=200, learning_rate=0.01, model_learning_rate=0.03, gamma=0.5)
    tiny("hmbsac", env, model_gradient_steps=300, model_batch_size=32, history=0, **settings).learn(100).save("model")
    model, sums = HMBSAC.load("model"), [np.sum(action) for action in env.seen]
    up, down = (model.predict([start], deterministic=True)[0] for start in (-3, 3))
    assert (np.sum(up), np.sum(down)) == (max(sums), min(sums)) and env.action_space.contains(up)
    assert model.simulate([-3], [up]).observations.mean() == pytest.approx(-3 + 0.5 * (max(sums) - 0.4), abs=0.15)
    assert model.estimate_return(model, [3], 3, 8).mean > model.estimate_return(lambda obs: up, [3], 3, 8).mean
    action = model.act([3])
    assert env.action_space.contains(action)
    with pytest.raises(ValueError, match=r"^action "):
        model.observe([3], action + 0.5, 0, [3], False, False)
    model.observe([3], action, 0, [3], False, False)
    assert np.array_equal(model.replay_buffer.actions[0, 0], np.ravel(action))


@pytest.mark.parametrize("name", ["discrete", "whole"])
def test_logged_choices_are_cloned(name):
    obs = np.linspace(-3, 3, 120, dtype=np.float32)[:, None]
    actions = np.where(obs > 0, -1, 1).reshape(120, *SPACES[name].shape)
    data = dict(observations=obs, actions=actions, rewards=obs[:, 0], truncations=np.arange(120) == 119)
    model = tiny("mbsac", Stepper(SPACES[name]), history=0, policy_kwargs=dict(net_arch=[64]), gradient_horizon=0)
    assert model.learn_offline(data, 0).predict([[-2.5], [2.5]], deterministic=True)[0].flatten().tolist() == [1, -1]


@pytest.mark.parametrize(("space", "most"), [(spaces.Box(290, 300, (2,)), [0.3, 2]), (spaces.Box(0, 9, (1,), np.int64), 2.5)])
def test_no_action_changes_by_more_than_its_limit(space, most):
    env, noise = Stepper(space), NormalActionNoise(np.zeros(space.shape), np.ones(space.shape))
    model = tiny("hmbsac", env, max_action_change=most, action_noise=noise).learn(40)
    changes = np.abs(np.diff(np.reshape(env.seen, (8, 5, -1)).astype(float), axis=1)).max((0, 1))
    assert (changes <= most).all() and (changes > 0.79 * np.array(most)).all()
    imagined = one_step(model)[0].action
    assert (model.policy.actions.to_env(imagined).diff(dim=0).abs() <= th.tensor(most)).all()


def test_what_choices_cannot_have_is_refused():
    for settings in (dict(max_action_change=1), dict(action_noise=NormalActionNoise(np.zeros(1), np.ones(1)))):
        with pytest.raises(ValueError, match=f"{next(iter(settings))} needs a Box"):
            tiny("mbsac", "CartPole-v1", **settings)


@pytest.mark.parametrize("name", ["dac", "residual_sac"])
def test_the_other_off_policy_algorithms_refuse_whole_numbers(name):
    with pytest.raises(ValueError, match="only supports real-valued actions"):
        tiny(name, Stepper(SPACES["whole"]))


@pytest.mark.parametrize(("env", "is_fed_back"), [("Pendulum-v1", True), ("CartPole-v1", False)])
def test_a_real_valued_action_has_a_gradient_toward_its_state_and_a_choice_has_none(env, is_fed_back):
    policy = tiny("mbsac", env).learn(20).policy
    agent = policy.agent(is_normalized=False)
    state = th.randn(4, agent.window.size, requires_grad=True)
    action = agent.act(list(policy.actor.parameters()), state, agent.actions.noise(th.randn(4, agent.actions.size)))[0]
    assert (th.autograd.grad(action[:, 0].sum(), state, allow_unused=True)[0] is not None) == is_fed_back
