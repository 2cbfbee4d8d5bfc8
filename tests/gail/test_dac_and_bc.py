from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ext import BC, DAC, GAIL
from sb3_ext.checkpoint import warm_start
from sb3_ext.demonstrations import load_demonstrations
from sb3_ext.gail import cloning
from sb3_ext.gail.bc import held_out_rows
from sb3_ext.offpolicy.transitions import Transitions
from tests.algorithms import tiny
from tests.plants import PI, Heater, logs
from tests.support import ToyEnv, differences, sb3_ext

EXPERT = logs(10, PI(1, 0), noise=0)
PROBES = np.float32([[302], [310], [318]])
SMALL = dict(policy_kwargs=dict(net_arch=[32]), seed=0)


def assert_acts_as_the_expert(model):
    assert model.predict(PROBES, deterministic=True)[0].ravel() == pytest.approx([318, 310, 302], abs=2.5)


class NeverStepped(Heater):
    def step(self, action):
        raise AssertionError("stepped")


@pytest.fixture(scope="module")
def clone():
    return BC("MlpPolicy", NeverStepped(), EXPERT, learning_rate=0.003, **SMALL).learn(500)


def test_all_three_clone_in_kelvin(clone):
    assert_acts_as_the_expert(clone)
    assert_acts_as_the_expert(gail := GAIL("MlpPolicy", Heater(), EXPERT, pretrain_steps=500, **SMALL).learn(0))
    assert gail.policy.log_std.exp().item() == pytest.approx(0.3 * EXPERT["actions"].std(), rel=1e-3)
    assert_acts_as_the_expert(DAC("MlpPolicy", Heater(), EXPERT, pretrain_steps=300, learning_starts=20, **SMALL).learn(24))


@pytest.mark.parametrize("name", ["gail", "bc", "dac"])
@pytest.mark.parametrize("shape", [(), (2, 3)], ids=str)
def test_actions_of_any_shape_are_cloned(name, shape):
    env = ToyEnv()
    env.action_space = gym.spaces.Box(-1, 1, shape)
    observations = np.random.default_rng(0).uniform(-1, 1, (200, 3))
    data = dict(observations=observations, actions=np.multiply.outer(0.8 * observations[:, 0], np.ones(shape)))
    settings = dict(learning_rate=0.01) if name == "bc" else dict(pretrain_steps=400)
    model = tiny(name, env, demonstrations=data, **settings).learn(200 if name == "bc" else 14)
    assert np.abs(model.predict(observations, deterministic=True)[0] - data["actions"]).mean() < 0.15


def test_whole_episodes_are_held_out_if_there_are_enough():
    many, one = (load_demonstrations(logs(n), Heater()) for n in (10, 1))
    assert np.flatnonzero(held_out_rows(many, 0.2)).tolist() == [*range(80, 100), *range(180, 200)]
    assert np.flatnonzero(held_out_rows(one, 0.2)).tolist() == [16, 17, 18, 19]
    assert not held_out_rows(many, 0).any()


class Watches(BaseCallback):
    def _on_training_start(self):
        self.checks = []

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        self.checks.append(
            (self.logger.name_to_value["train/holdout_loss"], self.model.predict(PROBES, deterministic=True)[0])
        )


def test_cloning_stops_when_the_held_out_episodes_get_worse_and_keeps_its_best_weights():
    data = EXPERT | {"actions": np.random.default_rng(0).uniform(300, 320, (200, 1))}
    model = BC.from_spaces(
        Heater().observation_space, Heater().action_space, demonstrations=data, check_freq=5, patience=3, **SMALL
    )
    model.learn(10_000, watcher := Watches())
    losses, actions = zip(*watcher.checks, strict=True)
    assert model.num_timesteps == 5 * len(losses) < 1000 and np.argmin(losses) == len(losses) - 4
    np.testing.assert_array_equal(model.predict(PROBES, deterministic=True)[0], actions[-4])


@pytest.mark.parametrize("algorithm", [PPO, SAC, DAC])
def test_a_clone_starts_another_algorithm_with_no_random_actions(algorithm, monkeypatch):
    monkeypatch.setattr(cloning, "START_STEPS", 300)
    observations = np.random.default_rng(0).uniform(-1, 1, (200, 3))
    data = dict(observations=observations, actions=0.8 * observations[:, :2])
    BC("MlpPolicy", ToyEnv(), data, learning_rate=0.01, **SMALL).learn(200).save("clone")
    own = {PPO: dict(n_steps=8, batch_size=8, n_epochs=1), SAC: {}, DAC: dict(pretrain_steps=300)}[algorithm]
    model = warm_start(algorithm, "clone.zip", ToyEnv(), demonstrations=data, **own, **SMALL)
    model.action_space.sample = None
    actions = model.learn(8).predict(observations, deterministic=True)[0]
    assert isinstance(model, algorithm) and np.abs(actions - data["actions"]).mean() < 0.1


def test_the_zoo_starts_sac_from_a_clone_with_sacs_own_entry(monkeypatch):
    monkeypatch.setattr(cloning, "START_STEPS", 2)
    sb3_ext("train", "--algo", "bc", "--env", "Pendulum-v1", "-n", 2, "--eval-freq", -1)
    sb3_ext(
        "train",
        "--algo",
        "sac",
        "--env",
        "Pendulum-v1",
        "-n",
        5,
        "--eval-freq",
        -1,
        "-i",
        "logs/bc/Pendulum-v1_1/Pendulum-v1.zip",
    )
    assert SAC.load(Path("logs/sac/Pendulum-v1_1/Pendulum-v1.zip")).learning_rate == 1e-3
    with pytest.raises(ValueError, match="but not DQN"):
        tiny("bc", "CartPole-v1").start(DQN, "CartPole-v1", buffer_size=10)


class Unpaid(gym.RewardWrapper):
    def reward(self, reward):
        return -77.0


def test_dac_never_trains_on_the_environments_reward():
    assert differences(tiny("dac").learn(40), tiny("dac", Unpaid(gym.make("Pendulum-v1"))).learn(40)) == []


@pytest.mark.parametrize(("absorbing", "expected"), [(True, [0.5, 0.5 - 2 * 3]), (False, [0.5, 0.5])])
def test_a_termination_earns_the_absorbing_states_reward_for_ever(absorbing, expected, monkeypatch):
    model = tiny("dac", gamma=0.75, absorbing_states=absorbing).learn(1)
    monkeypatch.setattr(model.discriminator, "forward", lambda inputs: th.where(inputs[0][:, -1] > 0, -2.0, 0.5))
    steps = Transitions(th.ones(2, 3), th.zeros(2, 1), th.zeros(2), th.ones(2, 3), th.tensor([0.0, 1]))
    assert model._rewards(steps).tolist() == expected


def test_dac_rewards_its_batches_as_predict_reward_does_and_learns_from_states_alone():
    model = tiny("dac", Heater(), demonstrations=EXPERT).learn(30)
    steps = model._expert_sample(5)
    expected = model.predict_reward(steps.obs.numpy(), model.policy.unscale_action(steps.action.numpy()))
    np.testing.assert_allclose(model._rewards(steps), expected, atol=1e-5)
    states = {name: array for name, array in EXPERT.items() if name != "actions"}
    assert tiny("dac", Heater(), demonstrations=states, state_only=True).learn(30)._n_updates > 0


def test_both_players_slow_down_together():
    model = tiny("dac", full_rate_updates=4, learning_rate=0.01, discriminator_learning_rate=0.1).learn(30)
    assert 0 < model._n_close_updates <= model._n_updates
    model._n_close_updates = 400
    model.train(1, 8)
    optimizers = model.actor_optimizer, model.critic_optimizer, model.discriminator_optimizer
    assert [optimizer.param_groups[0]["lr"] for optimizer in optimizers] == pytest.approx([0.001, 0.001, 0.01])
