"""The defaults, and the settings that have no meaning."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th

from sb3_ext import HMBSAC, MBSAC
from sb3_ext.hmbsac import defaults, termination_fns
from tests.algorithms import tiny
from tests.support import differences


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
        (dict(history="long"), "history must be"),
        (dict(history=(1, 2, 3)), "history must be"),
        (dict(history=10_000), "history must be"),
        (dict(exogenous=[3]), "column 3, which does not exist"),
        (dict(exogenous=2), "must be a list"),
        (dict(exogenous=[2, -1]), "twice"),
        (dict(observation_limits={"speed": (0, 1)}), "column 'speed', which does not exist"),
        (dict(observation_limits={2: (1, 0)}), "is empty"),
        (dict(observation_limits={2: (None, None)}), "limits nothing"),
        (dict(observation_limits={2: 5}), r"must be \(low, high\)"),
        (dict(observation_limits={}), "must be None or"),
        (dict(observation_limits={2: (0, 1)}, exogenous=[2]), "No action can keep"),
        (dict(observation_limits={2: (0, 1)}, real_ratio=1), "fits none"),
        (dict(max_action_change=0), "no room to move"),
        (dict(max_action_change=[1, 2]), "one for each action"),
        (dict(move_cost=-1), "move_cost must be"),
        (dict(reward_fn=lambda obs, action, next_obs: action), r"reward_fn must return shape \(batch,\)"),
        (dict(termination_fn=lambda obs: obs), r"called as termination_fn\(obs, action, next_obs\)"),
        (dict(start_state_fn=lambda n: th.zeros(n, 2)), r"start_state_fn\(n\) must return"),
        (dict(start_state_fn=lambda: th.zeros(3)), r"start_state_fn\(n\) must return"),
        (dict(backup_policy=lambda obs, time: obs), r"backup_policy\(obs\)"),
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


def test_a_reward_that_is_not_finite_stops_training_before_the_agent_learns_from_it():
    model = tiny("hmbsac", reward_fn=lambda obs, action, next_obs: action[:, 0] / 0)
    with pytest.raises(ValueError, match="NaN or infinity"):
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


def test_a_given_number_of_updates_is_made_after_every_step():
    model = MBSAC("MlpPolicy", "Pendulum-v1", gradient_steps=2, learning_starts=10, real_ratio=1).learn(17)
    assert model._n_updates == 14


@pytest.mark.parametrize(
    "settings",
    [dict(real_ratio=0.5), dict(rollout_n_steps=4), dict(gradient_horizon=3), dict(sampling="ds"), dict(rollout_length=9)],
)
def test_each_setting_changes_what_is_learned(settings):
    assert any("critic" in name for name in differences(tiny("hmbsac").learn(20), tiny("hmbsac", **settings).learn(20)))


def test_the_defaults_set_what_the_user_leaves_out(monkeypatch):
    monkeypatch.setattr(defaults, "SCARCE", 40)
    model = tiny("mbsac", gradient_steps=None, model_train_freq=None, learning_starts=19, train_freq=1).learn(46)
    assert model._n_updates == sum(max(round(40 / n), 1) for n in range(20, 47))
    assert model.world_model.n_fits == 2


@pytest.mark.parametrize(("saved", "given"), [(0, 2), (2, 0)])
def test_the_horizon_can_change_at_load(saved, given):
    tiny("hmbsac", gradient_horizon=saved).learn(14).save("model")
    assert differences(*(HMBSAC.load("model", gym.make("Pendulum-v1"), gradient_horizon=h).learn(20) for h in (saved, given)))
