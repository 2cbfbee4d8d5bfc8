import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext.feudal import losses
from sb3_ext.feudal.policies import FeudalState
from tests.algorithms import tiny
from tests.support import ToyEnv


@pytest.fixture
def model():
    """After two rollouts of episodes of many lengths, with the weights that collected them."""
    lengths = iter([4, 7, 13])
    env = make_vec_env(lambda: ToyEnv(length=next(lengths)), 3)
    return tiny("feudal", env, learning_rate=0.0, manager_gamma=0.5, gae_lambda=1).learn(60)


@pytest.mark.parametrize("given", ["goal_sums", "imposed"])
def test_training_sees_what_acting_saw(model, given):
    rollout = model._rollout
    record = {name: value.flatten(0, 1) for name, value in rollout.record.items()}
    goals = {"goal_sums": rollout.record["goal_sum"]} if given == "goal_sums" else {"imposed": rollout.record["goal"]}
    now = model.policy.replay(rollout.observations.flatten(0, 1), rollout.first_state, rollout.record["age"], **goals)
    th.testing.assert_close(now.goals, record["own_goal"])
    th.testing.assert_close(now.values, record["values"])
    th.testing.assert_close(now.distribution.log_prob(rollout.actions.flatten(0, 1)), record["log_prob"])


def test_each_environment_has_its_own_clock_which_bootstrapping_does_not_advance(model):
    state = FeudalState(*model._state)
    assert state.age.tolist() == [20 % 4, 20 % 7, 20 % 13]
    assert not any(part[0].any() for part in state), "nothing survives a reset"
    assert state.goals[2].norm(dim=1).tolist() == pytest.approx([1, 1, 1]), "the manager runs at every step"


def test_the_managers_lstm_is_dilated(model):
    policy = model.policy

    def cells(first_obs):
        state, seen = policy.initial_state(1), []
        for obs in [first_obs, *[th.zeros(1, 3)] * 6]:
            state = policy.step(obs, state, deterministic=True).state
            seen.append(FeudalState(*state).manager_cell[0, -1])
        return th.stack(seen)

    assert (cells(th.ones(1, 3)) != cells(-th.ones(1, 3))).any(1).tolist() == [True, False, False] * 2 + [True]


@pytest.mark.parametrize(
    ("loss", "trained", "untouched"), [("worker", "worker_lstm", "manager"), ("manager", "manager_lstm", "worker")]
)
def test_each_level_learns_from_its_own_objective_alone(model, loss, trained, untouched):
    model.policy.zero_grad()
    figures = model._losses(model._rollout, model._targets(model._rollout), th.arange(3))
    figures[f"{loss}_loss"].backward()
    moved = [name for name, weight in model.policy.named_parameters() if weight.grad is not None and weight.grad.any()]
    assert any(name.startswith(trained) for name in moved)
    assert not any(name.startswith(untouched) for name in moved)


def test_returns_accumulate_with_each_levels_discount(model):
    rollout, targets = model._rollout, model._targets(model._rollout)
    # Steps 2 to 5 of the first environment are a whole episode, which times out.
    latents, goals = (rollout.record[name][2:6, 0] for name in ("latent", "goal"))
    reached, final_values = rollout.following["latent"][2:6, 0], rollout.following["values"][5, 0]
    intrinsic = [
        sum(losses.cosine(reached[t] - latents[i], goals[i]) for i in range(max(t - 2, 0), t + 1)) / 3 for t in range(4)
    ]
    intrinsic = [reward - model.logger.name_to_value["feudal/intrinsic_reward"] for reward in intrinsic]
    for column, (rewards, gamma) in enumerate([([1] * 4, model.gamma), (intrinsic, model.gamma), ([1] * 4, 0.5)]):
        expected = sum(gamma**t * reward for t, reward in enumerate([*rewards, final_values[column]]))
        th.testing.assert_close(targets.returns[2, 0, column], expected)
    advantages, coef = targets.returns - rollout.record["values"], model.logger.name_to_value["feudal/intrinsic_coef"]
    assert (coef * advantages[..., 1]).std() / advantages[..., 0].std() == pytest.approx(0.1, rel=1e-3)
    th.testing.assert_close(targets.worker_advantage, advantages[..., 0] + coef * advantages[..., 1])
    th.testing.assert_close(targets.direction[2, 0], latents[3] - latents[0])


def test_a_change_of_the_goals_counts_as_a_change_of_the_workers_policy():
    model = tiny("feudal", learning_rate=0.0, policy_kwargs=dict(random_goal_prob=0.5))
    model.policy.goal_embedding.weight.data *= 100
    model.learn(10)

    def divergence():
        return model._losses(model._rollout, model._targets(model._rollout), th.arange(1))["approx_kl"].item()

    assert divergence() == pytest.approx(0, abs=1e-7)
    model.policy.manager_lstm.bias_ih_l0.data += 1
    assert divergence() > 1e-4


def test_the_manager_pays_for_what_its_new_goals_do_to_the_worker(model):
    def losses_now():
        return model._losses(model._rollout, model._targets(model._rollout), th.arange(3))

    def means(**goals):
        rollout = model._rollout
        now = model.policy.replay(rollout.observations.flatten(0, 1), rollout.first_state, rollout.record["age"], **goals)
        return now.distribution.distribution.mean

    assert losses_now()["goal_change"].item() == pytest.approx(0, abs=1e-12)
    model.policy.manager_lstm.bias_ih_l0.data += 1
    model.policy.log_std.data.fill_(-3)
    record, figures = model._rollout.record, losses_now()
    imposed = record["goal"] * (record["goal"] != record["own_goal"]).any(2, keepdim=True)
    change = (means(imposed=imposed) - means(goal_sums=record["goal_sum"])) / np.exp(-3)
    assert figures["goal_change"].item() == pytest.approx(change.square().mean().item(), rel=1e-3)
    model.goal_change_coef = 0
    assert (figures["loss"] - losses_now()["loss"]).item() == pytest.approx(5 * figures["goal_change"].item(), rel=1e-2)

    model.policy.zero_grad()
    figures["goal_change"].backward()
    moved = {name.split(".")[0] for name, weight in model.policy.named_parameters() if weight.grad is not None}
    assert moved == {"encoder", "manager_space", "manager_lstm"}


def test_the_manager_looks_further_ahead_than_the_worker():
    lambdas = [tiny("feudal", gae_lambda=0.125, manager_gae_lambda=given)._manager_lambda() for given in ("auto", 0.9)]
    assert lambdas == pytest.approx([0.5, 0.9])


def test_the_critics_see_the_observation_alone():
    policy = tiny("feudal").learn(10).policy
    first = policy.step(th.ones(1, 3), policy.initial_state(1), True)
    assert first.record["values"].all()
    assert th.equal(first.record["values"], policy.step(th.ones(1, 3), first.state, True).record["values"])


def test_the_worker_acts_through_its_goals_alone(model):
    obs, state = th.randn(5, 3), model.policy.initial_state(5)
    assert not model.policy.step(obs, state, True, th.zeros(5, 6)).actions.any()
    assert model.policy.step(obs, state, True).actions.all()


def test_predict_carries_the_goals(model):
    obs = np.ones((2, 3))
    first, state = model.predict(obs, deterministic=True)
    second, _ = model.predict(obs, state, np.array([True, False]), deterministic=True)
    assert (first == second).all(1).tolist() == [True, False]


def test_bad_settings():
    with pytest.raises(ValueError, match="horizon=11 exceeds n_steps=10"):
        tiny("feudal", horizon=11)
    with pytest.raises(ValueError, match="Give horizon to Feudal itself"):
        tiny("feudal", policy_kwargs=dict(horizon=2))
