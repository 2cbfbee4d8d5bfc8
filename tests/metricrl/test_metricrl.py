import json
import re
from collections import Counter
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch.distributions import Normal, kl_divergence

from sb3_ext import MetricRL
from sb3_ext.metricrl import views
from tests.algorithms import tiny, tiny_flags
from tests.support import ROOT, ToyEnv, python, sb3_ext


class Audited(MetricRL):
    """Checks the bounds, by other means than its own, after the centres move and after each update."""

    def _policy_now(self):
        with th.no_grad():
            return Normal(self.policy.mean(self._samples().states), self.policy.log_std.exp())

    def _audit(self, event):
        assert kl_divergence(self._policy_now(), self.collector).sum(1).mean() <= self.max_kl + 1e-5
        assert {tuple(centre) for centre in self.policy.centres.tolist()} <= self.visited
        self.events[event] += 1

    def _move_centres(self, *args):
        counts = super()._move_centres(*args)
        self._audit("search")
        return counts

    def train(self):
        self.collector = self._policy_now()
        super().train()
        self._audit("update")
        self.events.update(name for name in ("swapped", "deleted") if self.logger.name_to_value[f"experts/{name}"])
        if (floor := self.logger.name_to_value.get("train/entropy_floor")) is not None:
            entropy = self._policy_now().entropy()[0].sum()
            assert entropy >= floor - 1e-5
            self.events["floor binds"] += bool(entropy < floor + 1e-4)


@pytest.mark.parametrize(("seed", "normalize", "scale"), [(0, False, "auto"), (1, True, [1, 1, 4])])
def test_the_bounds_hold_and_centres_are_visited_states(seed, normalize, scale):
    visited = set()

    def wrapper(env):
        # A cost on the action, so that the entropy is worth lowering.
        env = gym.wrappers.TransformObservation(env, lambda obs: visited.add(tuple(obs.tolist())) or obs, None)
        return gym.wrappers.TransformReward(env, lambda _: -abs(float(env.unwrapped.last_u) - np.sin(env.unwrapped.state[0])))

    env = make_vec_env("Pendulum-v1", 4, wrapper_class=wrapper, env_kwargs=dict(max_episode_steps=20))
    settings = dict(n_steps=32, batch_size=64, n_epochs=4, critic_epochs=1, n_proposals=50, std_learning_rate=0.03, gamma=0)
    settings |= dict(max_kl=0.03, distance_scale=scale)
    model = Audited("MlpPolicy", VecNormalize(env) if normalize else env, n_experts=5, seed=seed, **settings)
    model.visited, model.events = visited, Counter()
    model.learn(128 * 40, log_interval=None)
    expected = ["update", "swapped", "floor binds", *([] if scale == "auto" else ["search", "deleted"])]
    assert all(model.events[event] >= 2 for event in expected), model.events


def test_without_swapping_and_deletion_the_centres_stay():
    model = tiny("metricrl", swap=False, delete=False).learn(10)
    centres = model.policy.centres.clone()
    assert th.equal(centres, model.learn(60).policy.centres)


def test_the_explanation_adds_up_to_the_action():
    model = tiny("metricrl", ToyEnv(action="asymmetric")).learn(50)
    obs = np.random.default_rng(0).uniform(-1, 1, (20, 3))
    why = model.explain(obs)
    assert why.default_action.tolist() == [0.5, -20]
    np.testing.assert_allclose(why.shares.sum(1) + why.default_share, 1, rtol=1e-6)
    np.testing.assert_allclose(why.shares @ why.actions + np.outer(why.default_share, why.default_action), why.mean, rtol=1e-5)
    np.testing.assert_array_equal(why.mean.clip([0, -30], [1, -10]), model.predict(obs, deterministic=True)[0])
    np.testing.assert_allclose(model.explain(obs[3]).shares, why.shares[3], rtol=1e-5)
    assert why.mean.std(0).min() > 1e-3


@pytest.mark.parametrize("normalize", [False, True])
def test_the_manuals_numpy_reproduces_the_policy_without_torch(normalize):
    env = VecNormalize(make_vec_env("Pendulum-v1"), norm_obs=normalize, clip_obs=1.5)
    model = tiny("metricrl", env).learn(100)
    # Half of them lie where VecNormalize clips.
    raw = np.concatenate([model.policy.centres.numpy() + 0.01, model.policy.centres.numpy() * 1.5 + 0.3])
    model.save("model")
    MetricRL.load("model").export("rules.json", ["cos", "sin", "θ'"])
    [code] = [
        block
        for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/metricrl.md").read_text("utf-8"), re.S)
        if "def act" in block
    ]
    check = f"import sys\nassert 'torch' not in sys.modules\nprint([act(obs).tolist() for obs in {raw.tolist()}])"
    actions = json.loads(python("-c", code + check).stdout)
    np.testing.assert_allclose(actions, model.predict(env.normalize_obs(raw), deterministic=True)[0], atol=1e-5)
    assert np.std(actions) > 1e-3


def test_inspect_prints_the_rules_and_draws_the_prototypes(capsys):
    sb3_ext("train", *tiny_flags("metricrl"), "-n", 30)
    capsys.readouterr()
    command = (
        "inspect",
        "logs/metricrl/Pendulum-v1_1/Pendulum-v1.zip",
        "--env",
        "Pendulum-v1",
        "--out",
        "views",
        "--episodes",
        1,
    )
    sb3_ext(*command, "--feature-names", "[b]x", "y", "speed")
    printed = capsys.readouterr().out
    assert "[b]x" in printed and "Does" in printed and max(map(len, printed.splitlines())) <= 80
    assert {path.name for path in Path("views").iterdir()} == {"activations.png", "prototypes.png", "rules.json"}
    with pytest.raises(ValueError, match="has 1 names, but an observation has 3"):
        sb3_ext(*command, "--feature-names", "x")


def test_the_actions_that_are_shown_are_those_that_the_environment_gets():
    model = tiny("metricrl").learn(30)
    model.policy.actions.data *= 1000
    acted = model.predict(model.policy.centres.numpy(), deterministic=True)[0]
    assert np.abs(acted).max() == 2 and np.allclose(views._applied(model), acted)


def test_scales_follow_a_spread_that_grows():
    env = gym.wrappers.TransformObservation(ToyEnv(), lambda obs: obs * reach, None)
    model, reach = tiny("metricrl", env, max_kl=0.03), 0.01
    first, reach = model.learn(10).policy.distance_scale.clone(), 1
    assert (model.learn(200).policy.distance_scale > 20 * first).all()


def test_scales():
    assert tiny("metricrl", distance_scale=np.array([1, 2, 8])).learn(10).policy.distance_scale.tolist() == [1, 2, 8]
    model = tiny("metricrl").learn(10)
    np.testing.assert_allclose(model.policy.distance_scale, 3**0.5 * model.rollout_buffer.observations.std((0, 1)), rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(n_experts=2), "n_experts must be an integer of at least 3"),
        (dict(n_experts=11), "raise n_steps"),
        (dict(distance_scale=[1, 2]), "1 or 3 positive numbers"),
        (dict(distance_scale="std"), "1 or 3 positive numbers"),
        (dict(max_kl=0), "max_kl must be"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        tiny("metricrl", **settings)


def test_max_kl_follows_a_schedule_down_to_zero():
    model, changes = tiny("metricrl", max_kl="piecewise_0.5:0.05_0.6:0", action_learning_rate=1), []
    train = model.train
    model.train = lambda: train() or changes.append(model.logger.name_to_value["train/kl"])
    model.learn(100)
    assert max(changes[:5]) > 0.01 and np.max(changes[5:]) < 1e-5


def test_frames_stacked_on_normalisation_are_refused():
    with pytest.raises(ValueError, match="beneath frame stacking"):
        tiny("metricrl", VecFrameStack(VecNormalize(make_vec_env("Pendulum-v1")), 2)).learn(10)
