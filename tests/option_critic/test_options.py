import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from sb3_ext.option_critic.usage import OptionUsage
from tests.algorithms import tiny
from tests.support import ToyEnv


def fix_output(network, values):
    network[-1].weight.data.zero_()
    network[-1].bias.data[:] = th.tensor(values)


@pytest.mark.parametrize("name", ["option_critic", "option_ppo"])
def test_predict_carries_the_option_and_drops_it_at_an_episodes_start(name):
    model = tiny(name, ToyEnv(action="discrete"))
    # Option 0 is the one to choose, and takes action 2. Option 1 takes action 1, and would rarely stop.
    fix_output(model.policy.actor, [0, 0, 9, 0, 9, 0])
    fix_output(model.policy.q_net, [1, 0])
    fix_output(model.policy.upper, [0, -1.5, 9, 0][: 2 * model.policy.n_upper_outputs])
    state, taken = (np.array([2, 2]), np.zeros(2, np.float32)), []
    for step in range(5):
        actions, state = model.predict(np.zeros((2, 3)), state, np.array([False, step == 1]), deterministic=True)
        taken.append(actions.tolist())
    assert taken == [[1, 1], [1, 2], [1, 2], [2, 2], [2, 2]]
    with pytest.raises(ValueError, match="state is for 2 environments"):
        model.predict(np.zeros(3), state)


def test_sampled_options_follow_the_high_policy():
    policy = tiny("option_ppo").policy
    fix_output(policy.upper, th.tensor([0.9, 0.2, 0.75, 0.5]).logit().tolist())
    record = policy.step(th.zeros(20_000, 3), (th.full((20_000,), 2), th.zeros(20_000))).record
    assert (record["option"] == 0).float().mean().item() == pytest.approx(0.2 * 0.75, abs=0.01)
    assert record["stopped"].float().mean().item() == pytest.approx(0.2, abs=0.01)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_with_one_option_the_loss_and_gradients_are_ppos(env_id):
    settings = dict(n_steps=40, batch_size=80, n_epochs=1, ent_coef=0.1, learning_rate=0.0, max_grad_norm=1e9, seed=0)
    settings |= dict(target_kl=None, gamma=0.99)
    ours = tiny("option_ppo", make_vec_env(env_id, 2, env_kwargs=dict(max_episode_steps=15)), n_options=1, **settings).learn(
        80
    )
    rollout, policy = ours._rollout, ours.policy
    stock = PPO("MlpPolicy", make_vec_env(env_id, 2), policy_kwargs=dict(net_arch=[8]), **settings).learn(0)
    buffer = stock.rollout_buffer
    buffer.observations[:], buffer.actions[:] = rollout.observations, rollout.actions.view(40, 2, 1)
    buffer.values[:], buffer.log_probs[:] = rollout.record["value"], rollout.record["log_prob"]
    rewards = rollout.rewards / ours._reward_totals.plus(rollout.rewards.numpy(), rollout.dones.numpy()).unit(0.99)
    buffer.rewards[:] = rewards + 0.99 * rollout.following["value"] * (rollout.dones & ~rollout.terminations)
    buffer.episode_starts[1:], buffer.full = rollout.dones[:-1], True
    buffer.compute_returns_and_advantage(rollout.following["value"][-1], rollout.dones[-1].numpy())

    # Moved off the policy that collected the data, so that the clipping acts.
    policy.actor[-1].bias.data[0] += 0.5
    theirs = stock.policy
    layers = theirs.mlp_extractor.policy_net[0], theirs.action_net, theirs.mlp_extractor.value_net[0], theirs.value_net
    pairs = list(zip((*policy.actor[::2], *policy.q_net[::2]), layers, strict=True))
    for our_layer, their_layer in pairs:
        their_layer.load_state_dict(our_layer.state_dict())
    stock.train()
    ours.train()
    assert stock.logger.name_to_value["train/clip_fraction"] > 0
    assert ours.logger.name_to_value["train/loss"] == pytest.approx(stock.logger.name_to_value["train/loss"], rel=1e-5)
    for our_layer, their_layer in pairs:
        th.testing.assert_close(our_layer.weight.grad, their_layer.weight.grad, atol=1e-4, rtol=1e-4)


def test_deliberation_is_charged_for_switches_and_not_for_a_first_choice():
    model = tiny("option_ppo", ToyEnv(length=5), n_steps=50, deliberation_cost=0.25, gamma=1, gae_lambda=1, learning_rate=0.0)
    fix_output(model.policy.q_net, [0, 0])
    fix_output(model.policy.upper, [3, 3, 0, 0])
    model.env.envs[0].unwrapped.terminates = True
    samples = model._samples(model.learn(50)._rollout)
    options, previous = samples.option.view(10, 5), samples.previous.view(10, 5)
    assert (previous[:, 0] == -1).all() and th.equal(previous[:, 1:], options[:, :-1])
    n_switches = (options.diff() != 0).sum(1)
    assert n_switches.sum() > 5
    th.testing.assert_close(samples.returns.view(10, 5)[:, 0], 5 - 0.25 * n_switches)


def transition(done=0.0):
    """Option 1 takes action 0, from 0s to 1s, for a reward of 1."""
    return ReplayBufferSamples(th.zeros(1, 3), th.tensor([[0, 1]]), th.ones(1, 3), th.tensor([[done]]), th.ones(1, 1))


@pytest.mark.parametrize("done", [0.0, 1.0])
def test_termination_is_trained_at_the_next_state_for_the_option_that_arrived(done):
    model = tiny("option_critic", ToyEnv(action="discrete"), termination_margin=0.5)
    fix_output(model.policy.q_net, [3, 1])
    model.policy.upper = layer = th.nn.Linear(3, 2)
    fix_output([layer], [0, 0])
    model._option_losses(transition(done))["termination_loss"].backward()
    # At the state before, which is all zeros, the weights would have no gradient.
    assert layer.weight.grad.tolist() == [[0] * 3, [0.25 * (1 - 3 + 0.5) * (1 - done)] * 3]


def test_the_target_comes_from_the_target_network():
    model = tiny("option_critic", ToyEnv(action="discrete"), gamma=0.5)
    fix_output(model.policy.q_net, [99, 1])
    fix_output(model.policy.target[1], [8, 4])
    fix_output(model.policy.upper, [99, 0])
    advantage = 1 + 0.5 * (4 + 8) / 2 - 1
    assert model._value_loss(transition()).item() == advantage**2
    assert model._option_losses(transition())["policy_gradient_loss"].item() == pytest.approx(advantage * np.log(3))


def test_policies_learn_from_every_fresh_step_and_no_other():
    env = make_vec_env(ToyEnv, 3, env_kwargs=dict(action="discrete"))
    model = tiny("option_critic", env, buffer_size=21).learn(24)
    fresh, stored = model._latest_transitions(model._n_fresh_steps), model.replay_buffer
    assert stored.pos == 1
    np.testing.assert_array_equal(fresh.observations, stored.observations[[0, 6]].reshape(6, 3))
    np.testing.assert_array_equal(fresh.actions, stored.actions[[0, 6]].reshape(6, 2))


def test_usage():
    usage = OptionUsage(3)
    option, previous = th.tensor([0, 0, 0, 1, 1, 0]), th.tensor([-1, 0, 0, 0, -1, 1])
    usage.add(dict(option=option, previous=previous, stopped=th.tensor([0, 1, 0, 1, 0, 1])))
    assert usage.durations.tolist() == [2, 1, 0]
    assert list(usage.figures().values()) == pytest.approx([4 / 6, 2 / 6, 0, 6 / 4, 3 / 4])


def test_divergence():
    policy = tiny("option_ppo").policy
    fix_output(policy.actor, [0, 2])
    assert policy.divergence(th.zeros(4, 3)) == pytest.approx(2**2 / 2)


@pytest.mark.parametrize(("balance_rate", "low", "high"), [(0, 0.9, 1), (0.1, 0.3, 0.7)])
def test_balancing_gives_a_less_valued_option_its_share(balance_rate, low, high):
    greedy = dict(exploration_initial_eps=0, exploration_final_eps=0)
    model = tiny("option_critic", balance_rate=balance_rate, learning_rate=0, **greedy)
    model.policy.q_net[-1].weight.data.zero_()
    model.policy.q_net[-1].bias.data = th.tensor([1.0, 0])
    options = model.learn(400).replay_buffer.actions[100:400, 0, 1]
    assert low <= (options == 0).mean() <= high


@pytest.mark.parametrize("algo", ["option_critic", "option_ppo"])
def test_the_units_of_the_reward_leave_the_training_alone(algo):
    def trained(factor):
        env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: factor * reward)
        return tiny(algo, env).learn(40).policy.q_net[-1].weight

    th.testing.assert_close(trained(1), trained(1024))
