"""Who acts in the real task, and which actor ``predict`` uses."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from torch.testing import assert_close

from sb3_ext.hmbsac.selection import LONGEST, MAX_LOSSES, Selector, Step, return_variance
from tests.algorithms import tiny
from tests.plants import drive
from tests.support import snapshot


class Bench:
    """A selector whose actors are told apart by a number in their weights."""

    def __init__(self, n_steps=100_000):
        self.policy, self.selector = tiny("hmbsac").policy, Selector()
        self.selector.n_steps = n_steps
        self.play(0)

    def play(self, total, n_steps=LONGEST, noise=0.0, done=True, overruled=False):
        for step in range(n_steps):
            reward = total / n_steps + noise * (-1) ** (10 * step // n_steps)
            self.selector.count(self.policy, Step(reward, False, done and step == n_steps - 1, overruled), True, True)

    def trial(self, actor, total, explored=0, **kwargs):
        """An exploring turn, and then a neutral one, for which the average actor has this number. Returns the chosen one's."""
        self.policy.average_actor.weights[0].fill_(actor)
        self.play(explored, noise=kwargs.get("noise", 0))
        self.play(total, **kwargs)
        return self.policy.chosen.network.weights[0].flatten()[0].item()


def test_an_actor_takes_over_unless_it_earns_clearly_less_than_the_record():
    bench = Bench()
    assert [bench.trial(*each) for each in ((1, 500), (2, 900), (3, 600), (4, 901))] == [1, 2, 2, 4]
    assert bench.selector.record == pytest.approx(901) and not bench.selector.follows_average


def test_where_returns_are_noisy_a_small_loss_is_no_loss():
    bench = Bench()
    assert [bench.trial(*each, noise=0.2) for each in ((1, 900), (2, 800), (3, 500))] == [1, 2, 2]


def test_rewards_that_vary_alike_in_every_episode_excuse_no_loss():
    bench = Bench()
    assert [bench.trial(actor, 900, noise=0.2) for actor in range(6)] == list(range(6))
    assert bench.trial(6, 800, noise=0.2) == 5


def test_a_newer_actor_may_fall_short_by_a_twentieth_of_the_range_of_all_scores():
    bench = Bench()
    assert [bench.trial(*each) for each in ((1, 1000), (2, 900), (3, 960))] == [1, 1, 3]


def test_a_lucky_record_is_tried_again_after_some_losses():
    bench = Bench()
    assert [bench.trial(1, 900)] + [bench.trial(2, 500) for _ in range(MAX_LOSSES)] == [1] * (1 + MAX_LOSSES)
    assert (bench.trial(3, 400), bench.trial(4, 500)) == (1, 4)


def test_a_task_that_never_ends_is_judged_in_pieces():
    bench = Bench()
    assert [bench.trial(*each, done=False) for each in ((1, 500), (2, 100), (3, 700))] == [1, 1, 3]


def test_a_trial_that_was_mostly_overruled_or_interrupted_has_no_verdict():
    bench = Bench()
    assert (bench.trial(1, 500), bench.trial(2, 900, overruled=True)) == (1, 1)
    bench.play(0)
    bench.selector.interrupt()
    bench.play(900)
    assert bench.selector.record == pytest.approx(500)


def test_there_is_no_trial_until_its_verdict_can_come_in_time_and_a_verdict_lapses():
    bench = Bench(0)
    turns = [(bench.play(1), bench.selector.turn)[1] for _ in range(7)]
    assert turns == ["neutral", "explore", "neutral", "explore", "trial", "explore", "trial"]
    assert not bench.selector.follows_average
    for _ in range(3):
        bench.play(1, overruled=True)
    assert bench.selector.follows_average


@pytest.mark.parametrize(("explored", "later", "n_adoptions"), [(200, 100, 1), (200, 300, 0), (50, 0, 0)])
def test_the_optimistic_mode_is_adopted_if_it_really_earns_more_before_and_after(explored, later, n_adoptions):
    bench = Bench()
    bench.trial(1, 100)
    bench.trial(2, later, explored)
    assert bench.selector.n_adoptions == n_adoptions


def test_the_variance_of_a_return_is_that_of_independent_rewards_and_a_trend_adds_little():
    found = np.mean([return_variance(list(np.random.randn(200))) for _ in range(300)])
    assert found == pytest.approx(200, rel=0.15)
    assert return_variance([1.0] * 97) == 0 and return_variance(list(np.linspace(0, 1, 200))) < 25


@pytest.mark.parametrize("how", ["one", "four", "own loop", "off"])
def test_predict_keeps_its_actor_when_later_ones_earn_less(how):
    offset = [0.0]

    def make():
        return gym.wrappers.TransformReward(gym.make("SB3Ext/Point-v0", max_episode_steps=2), lambda reward: offset[0])

    n_envs = 4 if how == "four" else 1
    model, obs = (
        tiny("hmbsac", make_vec_env(make, n_envs), real_trials=how != "off", gradient_steps=1, model_train_freq=999),
        np.zeros(2),
    )

    def go(n):
        drive(model, make(), n) if how == "own loop" else model.learn(n * n_envs, reset_num_timesteps=False)
        return model.predict(obs, deterministic=True)[0]

    go(50)
    offset[0] = -1.0
    assert np.array_equal(go(4), go(8)) == (how != "off")


def test_the_modes_take_turns_by_episodes_and_predict_is_neutral():
    model, flags = tiny("hmbsac", gym.make("Pendulum-v1", max_episode_steps=10), real_trials=False), []
    model.actor.register_forward_hook(lambda _, inputs, output: flags.append(inputs[0][0, -1].item()))
    model.learn(50)
    assert flags == [0] * 6 + [1] * 10 + [0] * 10 + [1] * 10
    model.predict(np.zeros(3))
    assert flags[-1] == 0


@pytest.mark.parametrize("net_arch", [[], [8], [8, 8]])
def test_an_adoption_makes_the_neutral_mode_act_and_value_as_the_optimistic_one_did(net_arch):
    policy = tiny("hmbsac", policy_kwargs=dict(net_arch=net_arch)).learn(30).policy
    obs, action = th.randn(5, 3), th.rand(5, 4)

    def outputs(mode):
        features = th.cat([obs, th.full((5, 1), mode)], dim=1)
        values = policy.value_shift[mode] + policy.value_scale[mode] * policy.critic(th.cat([features, action], dim=1))
        return policy.actor(features), policy.average_actor(features), values, policy.log_ent_coefs[mode].clone()

    neutral, optimistic = outputs(0), outputs(1)
    assert not th.allclose(neutral[0], optimistic[0])
    policy.adopt_optimistic_mode()
    assert_close(outputs(0), optimistic)
    assert_close(outputs(1), optimistic)


def test_deterministic_actions_come_from_a_trailing_average_of_the_actor():
    model, obs = tiny("mbsac", learning_rate=0.01).learn(60), np.random.randn(5, 3)
    first, last = snapshot(tiny("mbsac")), snapshot(model)
    start, actor, average = (
        part[f"['policy']['{name}.weights.0']"] for part, name in ((first, "actor"), (last, "actor"), (last, "average_actor"))
    )
    assert 0 < (average - actor).norm() < 0.5 * (start - actor).norm()
    before = model.predict(obs, deterministic=True)[0]
    model.actor.weights[0].data.zero_()
    assert (model.predict(obs, deterministic=True)[0] == before).all()


@pytest.mark.parametrize("net_arch", [[], [8, 8]])
@pytest.mark.parametrize("absorbed", [0.0, 1.0])
def test_new_scales_never_change_the_chosen_actor_and_change_the_others_unless_absorbed(net_arch, absorbed):
    policy = tiny("hmbsac", policy_kwargs=dict(net_arch=net_arch)).learn(14).policy
    obs = policy.obs_scaler.mean[None] + policy.obs_scaler.std

    def outputs():
        features = th.nn.functional.pad(policy.scale()(obs), (0, 1))
        pairs = th.cat([features, th.ones(1, policy.output_dim)], 1)
        others = policy.actor(features), policy.average_actor(features), policy.critic(pairs), policy.critic_target(pairs)
        return policy(obs, deterministic=True), *others

    before = outputs()
    policy.rescale(3 * th.randn(40, 3) + 1, absorbed)
    assert [th.allclose(a, b, atol=1e-4) for a, b in zip(before, outputs(), strict=True)] == [True] + [absorbed == 1] * 4
