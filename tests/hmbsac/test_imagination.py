"""Imagined rollouts, the user's functions and the settings that have no meaning."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch.testing import assert_close

from sb3_ext.hmbsac import termination_fns
from sb3_ext.hmbsac.model.losses import Moments
from sb3_ext.offpolicy.observations import Normalizer
from sb3_ext.offpolicy.transitions import RealData, mixed_batches
from tests.algorithms import tiny
from tests.support import ToyEnv


def with_mock_model(name, **kwargs):
    model = tiny(name, "SB3Ext/Point-v0", **dict(gradient_horizon=0, auto_scale=False, aleatoric_noise=False) | kwargs)
    model.world_model.predict = lambda obs, *_: Moments(*(th.tensor(row).expand(len(obs), 3) for row in MOMENTS))
    return model._imagination()


MOMENTS = [1.0, 2.0, 7.0], [0.1, 0.5, 0.25], [3.0, 0.0, 0.0]


def test_eta_moves_the_state_within_beta_deviations():
    step, _ = with_mock_model("hmbsac", beta=2).step(th.tensor([[10.0, 20.0]]), th.tensor([[0.3, 0.3, 1.0, -0.5]]))
    assert_close(step.next_obs, th.tensor([[11.2, 21.5]]))
    assert step.reward == 7.5


@pytest.mark.parametrize("noise", [False, True])
def test_mbsac_steps_by_the_mean_and_adds_noise_on_request(noise):
    step, _ = with_mock_model("mbsac", aleatoric_noise=noise).step(th.zeros(4000, 2), th.zeros(4000, 2))
    assert_close(step.next_obs.mean(0), th.tensor([1.0, 2.0]), atol=0.15, rtol=0)
    assert_close(step.next_obs.std(0), th.tensor([3.0 * noise, 0.0]), atol=0.15, rtol=0)


def test_rollouts_end_where_they_terminate():
    imagination = with_mock_model("mbsac", termination_fn=lambda obs, action, next_obs: next_obs[:, 0] >= 2)
    imagined, _ = imagination.rollouts(th.tensor([[1.0, 0], [0, 0], [-9, 0]]), 3)
    assert imagined.obs[:, 0].tolist() == [1, 0, -9, 1, -8, -7]
    assert imagined.terminated.tolist() == [1, 0, 0, 1, 0, 0]
    assert len(imagination.rollouts(th.full((5, 2), 9.0), 3)[0].obs) == 5


class Prize(gym.Wrapper):
    """Passing x = 0.5 ends the episode and pays 100. Nothing else pays."""

    def reset(self, **kwargs):
        self.env.reset(**kwargs)
        self.unwrapped.position = np.array([0.45, 0])
        return np.float32([0.45, 0]), {}

    def step(self, action):
        obs, _, _, truncated, info = self.env.step(action)
        return obs, 100.0 * (obs[0] > 0.5), bool(obs[0] > 0.5), truncated, info


def test_a_prize_for_ending_is_imagined_on_the_last_step_and_not_near_it():
    settings = dict(learning_starts=299, buffer_size=300, model_gradient_steps=200, model_learning_rate=0.01, seed=0)
    env = Prize(gym.make("SB3Ext/Point-v0", max_episode_steps=5))
    model = tiny("mbsac", env, termination_fn=lambda obs, action, next_obs: next_obs[:, 0] > 0.5, **settings).learn(300)
    with th.no_grad():
        step, _ = model._imagination().step(th.tensor([0.45, 0]).expand(41, 2), th.linspace(-1, 1, 41)[:, None].expand(41, 2))
    assert 0 < step.terminated.sum() < 41
    assert_close(step.reward, 100 * step.terminated, atol=1, rtol=0)


def test_n_step_transitions_end_at_the_state_that_their_rewards_lead_to():
    imagined, _ = with_mock_model("mbsac").rollouts(th.zeros(1, 2), 3, n_steps=2, gamma=0.5)
    assert (imagined.obs[:, 0].tolist(), imagined.next_obs[:, 0].tolist()) == ([0, 1, 2], [2, 3, 3])
    assert (imagined.reward.tolist(), imagined.terminated.tolist()) == ([10.5, 10.5, 7], [0.5, 0.5, 0])


@pytest.mark.filterwarnings("ignore:reward_fn disagrees")
@pytest.mark.parametrize("horizon", [0, 2])
def test_functions_get_the_environments_own_units_and_shapes(horizon):
    calls = []

    def reward_fn(obs, action, next_obs):
        calls.append((obs, action, next_obs))
        return action[:, 1]

    def start_state_fn(n):
        return {"a": np.zeros((n, 3)), "b": np.full((n, 1), 4.5)}

    env = VecNormalize(make_vec_env(lambda: ToyEnv("dict", "asymmetric")))
    settings = dict(n_rollouts=10, batch_size=10, gradient_horizon=horizon, novelty_coef=0)
    model = tiny("hmbsac", env, "MultiInputPolicy", reward_fn=reward_fn, start_state_fn=start_state_fn, **settings).learn(14)
    # The first call holds the function against the real data.
    assert (calls[1][0]["b"][:10, 0] == 4.5).sum() == 5
    for obs, action, next_obs in calls:
        assert all(0 <= b <= 5 for b in th.cat([obs["b"], next_obs["b"]]))
        assert all(env.action_space.contains(row) for row in action.detach().numpy())
    assert_close(model._imagined.reward, -20 + 10 * model._imagined.action[:, 1])


@pytest.mark.parametrize("keys", [None, ["b"]])
def test_normalizer_equals_vec_normalize(keys):
    env = VecNormalize(make_vec_env(lambda: ToyEnv("dict")), clip_obs=1.2, clip_reward=2, norm_obs_keys=keys)
    model = tiny("mbsac", env, "MultiInputPolicy").learn(12)
    obs, reward, layout = (
        {"a": np.random.randn(9, 3), "b": 5 * np.random.rand(9, 1)},
        9 * np.random.randn(9),
        model.policy.layout,
    )
    normalize = Normalizer(env, layout, th.device("cpu"))
    assert_close(normalize.obs(layout.flatten(obs)), layout.flatten(env.normalize_obs(obs)))
    assert_close(normalize.reward(th.tensor(reward).float()), th.tensor(env.normalize_reward(reward)))


def test_real_transitions_enter_with_eta_0():
    model = tiny("hmbsac", gradient_horizon=0).learn(30)
    real = RealData(model.replay_buffer, model.policy.layout, model.device)
    eta = mixed_batches(real, model._imagined, 3, (5, 8), 4).action[..., 1:]
    assert (eta[:, :3] == 0).all() and (eta[:, 3:] != 0).all()


@pytest.mark.parametrize("horizon", [0, 2])
def test_schedules_are_followed_and_imagined_data_never_outlives_its_model(horizon):
    schedules = dict(beta="lin_2", rollout_length="lin_1_9", real_ratio="piecewise_0.3:1_0.4:0")
    model = tiny("hmbsac", rollout_freq=1000, batch_size=11, gradient_horizon=horizon, **schedules)
    seen = {}

    def record(*_):
        if model._imagined is not None:
            seen[int(model.world_model.n_fits)] = len(model._imagined.obs), model.logger.name_to_value["imagined/beta"]
        return True

    model.learn(100, record)
    fits_at = [32, 48, 64, 80, 96]
    assert [size for size, _ in seen.values()] == [11 * round(1 + 8 * step / 100) for step in fits_at]
    assert [beta for _, beta in seen.values()] == pytest.approx([2 * (1 - step / 100) for step in fits_at])


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        (dict(model_type="deterministic", aleatoric_noise=True), "aleatoric_noise=True needs"),
        (dict(model_type="gp", sampling="ts1", model_kwargs={}), "has none"),
        (dict(model_type="gp"), "model_type='gp' has no 'net_arch'"),
        (dict(model_type="heteroskedastic"), "Did you mean 'heteroscedastic'"),
        (dict(model_kwargs=dict(n_members=3, n_elites=4)), "n_elites must be"),
        (dict(model_kwargs=dict(n_elites=1)), "no disagreement"),
        (dict(model_kwargs=dict(normalize_inputs=[1, 2])), "list of 4 positive scales"),
        (dict(model_kwargs=dict(activation_fn="swish")), "activation_fn has no 'swish'"),
        (dict(real_ratio=5), "real_ratio must be"),
        (dict(beta=-1), "beta must be"),
        (dict(rollout_length="lin_5"), "rollout_length must be"),
        (dict(ent_coef="automatic"), "ent_coef must be"),
        (dict(torch_compile="yes"), "torch_compile must be"),
        (dict(reward_fn="no.such.function"), "reward_fn='no.such.function' cannot be imported"),
    ],
)
def test_refused_at_construction(kwargs, message):
    with pytest.raises(ValueError, match=message):
        tiny("hmbsac", **kwargs)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        (dict(reward_fn=lambda obs, action, next_obs: action), r"reward_fn must return shape \(batch,\)"),
        (dict(reward_fn=lambda obs, action, next_obs: action[:, 0] / 0), "NaN or infinite"),
        (dict(start_state_fn=lambda n: th.zeros(n, 2)), "start_state_fn"),
    ],
)
def test_a_wrong_function_stops_training_before_the_agent_learns_from_it(kwargs, message):
    model = tiny("hmbsac", **kwargs)
    with pytest.raises(ValueError, match=message):
        model.learn(30)
    assert model._n_updates == 0


@pytest.mark.parametrize(
    ("task", "rule"),
    [
        *((task, "never") for task in ("HalfCheetah", "HumanoidStandup", "Pusher", "Reacher", "Swimmer")),
        *((task, task.lower()) for task in ("Ant", "Hopper", "Humanoid", "Walker2d")),
        ("InvertedPendulum", "inverted_pendulum"),
        ("InvertedDoublePendulum", "inverted_double_pendulum"),
    ],
)
def test_termination_rules_match_the_real_flags(task, rule):
    env = gym.make(f"{task}-v5")
    env.action_space.seed(0)
    obs, _ = env.reset(seed=0)
    steps = []
    for _ in range(200 if rule == "never" else 1500):
        action = env.action_space.sample()
        next_obs, _, terminated, truncated, _ = env.step(action)
        steps.append((obs, action, next_obs, terminated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    *arguments, flags = (th.tensor(np.array(column)) for column in zip(*steps, strict=True))
    assert flags.any() == (rule != "never")
    assert th.equal(getattr(termination_fns, rule)(*arguments), flags)
