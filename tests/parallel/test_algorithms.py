"""This process is one worker, and ``follower`` the other."""

import functools
import os
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch as th
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.common.spaces import map_parts, parts
from sb3_ext.parallel import data_parallel
from sb3_ext.parallel.launching import leading
from tests.support import ROOT, ToyEnv, differences, snapshot

OFF = dict(learning_starts=20, batch_size=8, buffer_size=500, train_freq=4)
ON = dict(n_steps=8, max_grad_norm=0.01, normalize_advantage=True)
SETTINGS = {
    A2C: ON,
    PPO: ON | dict(batch_size=8, n_epochs=2, ent_coef=0.1, clip_range=0.01, clip_range_vf=0.01),
    DDPG: OFF,
    TD3: OFF,
    SAC: OFF,
}
SETTINGS[DQN] = OFF | dict(target_update_interval=16, max_grad_norm=0.01)


@pytest.fixture(scope="module")
def on_both():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        with leading(2, "tests.parallel.follower") as workers:

            def call(function, *args):
                workers.send(1, [cloudpickle.dumps(functools.partial(function, *args))])
                return [function(*args, workers), cloudpickle.loads(b"".join(workers.receive(1)))]

            yield call
            workers.send(1, [])


def build(cls, rank=0, her=False, normalize=False, **overrides):
    """Each worker's episodes have another length."""
    if her:
        env = make_vec_env(lambda: BitFlippingEnv(8, continuous=cls is not DQN, max_steps=9 + rank), 2)
        overrides["replay_buffer_class"] = HerReplayBuffer
    else:
        n_envs = 1 if isinstance(overrides.get("train_freq"), tuple) else 2
        env = make_vec_env(lambda: ToyEnv(action="discrete" if cls is DQN else "box", length=5 + 2 * rank), n_envs)
    env = VecNormalize(env, norm_obs=not her) if normalize else env
    return cls(
        "MultiInputPolicy" if her else "MlpPolicy",
        env,
        policy_kwargs=dict(net_arch=[8]),
        **{"seed": 0} | SETTINGS[cls] | overrides,
    )


def trained(cls, overrides, workers):
    # Unseeded, so that each worker builds other weights.
    model = data_parallel(build(cls, workers.rank, normalize=True, seed=None, **overrides), workers)
    model.learn(96)
    wrapper = model.get_vec_normalize_env()
    running = [wrapper.ret_rms, *(parts(wrapper.obs_rms).values() if wrapper.norm_obs else ())]
    statistics = [np.append([rms.mean, rms.var], rms.count).tolist() for rms in running]
    lengths = {episode["l"] for episode in model.ep_info_buffer}
    entropy = getattr(model, "log_ent_coef", th.zeros(1)).item()
    return snapshot(model), dict(
        statistics=statistics, entropy=entropy, n=model._n_updates, steps=model.num_timesteps, l=lengths
    )


@pytest.mark.parametrize(
    ("cls", "overrides"),
    [
        *((cls, {}) for cls in SETTINGS),
        *((cls, dict(her=True)) for cls in (DDPG, TD3, SAC, DQN)),
        (TD3, dict(train_freq=(1, "episode"), gradient_steps=-1)),
        (PPO, dict(target_kl=1e-6, n_epochs=5, learning_rate=0.01)),
    ],
)
def test_the_workers_stay_identical(on_both, cls, overrides):
    (first, figures), (second, others) = on_both(trained, cls, overrides)
    assert differences(first, second) == []
    assert figures == others
    assert figures["n"] > 0 and 96 <= figures["steps"] < 112
    assert "her" in overrides or figures["l"] == {5, 7}, "the episodes of both are logged"
    assert "target_kl" not in overrides or figures["n"] < 15, "the limit ends updates early"


def gradients(cls, model, batch):
    """Those that each optimiser steps by, in one update on this batch."""
    seen = []
    model.set_logger(Logger(None, []))
    optimizers = [model.policy.optimizer] if cls in (A2C, PPO, DQN) else [model.actor.optimizer, model.critic.optimizer]
    for optimizer in [*optimizers, *([model.ent_coef_optimizer] if cls is SAC else [])]:
        weights = optimizer.param_groups[0]["params"]
        optimizer.register_step_post_hook(lambda *_, weights=weights: seen.extend(weight.grad.clone() for weight in weights))
    if cls in (A2C, PPO):
        buffer = model.rollout_buffer
        buffer.advantages = batch.advantages.numpy()
        buffer.get = lambda batch_size=None: iter([batch._replace(advantages=th.as_tensor(buffer.advantages))])
        model.train()
    else:
        model.replay_buffer.sample = lambda *_, **__: batch
        if cls is SAC:
            # Its noise cannot be split between two workers, so every row gets the same.
            distribution = model.actor.action_dist
            distribution.sample = lambda: (distribution.distribution.mean + 0.5 * distribution.distribution.stddev).tanh()
        model.train(1, 8)
    return seen


def quiet(cls):
    return build(cls, **dict(target_policy_noise=0, policy_delay=1) if cls is TD3 else {})


def half_gradients(cls, batch, workers):
    half = type(batch)(*(None if field is None else map_parts(lambda x: x.chunk(2)[workers.rank], field) for field in batch))
    return gradients(cls, data_parallel(quiet(cls), workers), half)


@pytest.mark.parametrize("cls", SETTINGS)
def test_the_averaged_gradient_is_that_of_the_joined_batch(on_both, cls):
    source = build(cls).learn(32)
    batch = next(source.rollout_buffer.get()) if cls in (A2C, PPO) else source.replay_buffer.sample(16)
    expected = gradients(cls, quiet(cls), batch)
    assert any(gradient.any() for gradient in expected)
    for found in on_both(half_gradients, cls, batch):
        th.testing.assert_close(found, expected, rtol=1e-4, atol=1e-7)


def updates_at(limit, workers):
    """Only the second worker's policy is far from the one that gathered its rollout: by a KL of e - 2, about 0.72."""

    def move(step, _):
        step["log_probs"] -= workers.rank
        return True

    model = data_parallel(build(PPO, target_kl=limit, learning_rate=0.0), workers).learn(32, move)
    return model._n_updates, model.target_kl


@pytest.mark.parametrize(("limit", "n_updates"), [(0.23, 1), (0.25, 2)])
def test_target_kl_limits_the_mean_over_the_workers(on_both, limit, n_updates):
    assert on_both(updates_at, limit) == [(n_updates, limit)] * 2


def observed(workers):
    seen = []
    model = data_parallel(build(PPO, normalize=True), workers)
    wrapper, reset = model.get_vec_normalize_env(), model.env.venv.reset
    model.env.venv.reset = lambda: seen.append(reset()) or seen[-1]
    model.learn(64, ConvertCallback(lambda *_: seen.append(wrapper.get_original_obs()) or True))
    return np.concatenate(seen), wrapper.obs_rms


def test_the_statistics_are_those_of_all_observations(on_both):
    (first, statistics), (second, _) = on_both(observed)
    assert not np.isin(first, second).any(), "each worker has its own seed"
    everything = np.concatenate([first, second])
    assert statistics.count == pytest.approx(len(everything), abs=1e-3)
    np.testing.assert_allclose([statistics.mean, statistics.var], [everything.mean(0), everything.var(0)], atol=1e-5)


def logged_names(workers):
    return [set(model.learn(32).logger.name_to_value) for model in (build(PPO), data_parallel(build(PPO), workers))]


def test_ppo_logs_what_it_logs_alone(on_both):
    alone, together = on_both(logged_names)[0]
    assert alone == together and "train/approx_kl" in alone


def stopped(cls, workers):
    model = data_parallel(build(cls), workers)
    return model.learn(1000, lambda *_: workers.rank == 0 or model.num_timesteps < 40).num_timesteps


@pytest.mark.parametrize("cls", [PPO, SAC])
def test_one_workers_callback_stops_both(on_both, cls):
    first, second = on_both(stopped, cls)
    assert first == second < 70


def unlike(workers):
    with pytest.raises(ValueError, match="n_epochs differs between the workers") as error:
        data_parallel(build(PPO, n_epochs=1 + workers.rank), workers).learn(64)
    return str(error.value)


def test_unlike_settings_are_refused_by_all(on_both):
    assert all(message.endswith("[1, 2]") for message in on_both(unlike))


def listening(_):
    own = {os.readlink(link) for link in Path("/proc/self/fd").iterdir() if link.exists()}
    rows = [row.split() for name in ("tcp", "tcp6") for row in Path("/proc/net", name).read_text().splitlines()[1:]]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


@pytest.mark.skipif(not Path("/proc/net/tcp6").exists(), reason="It reads Linux's tables of sockets.")
def test_the_workers_listen_on_the_loopback_alone(on_both):
    assert on_both(listening) == [{"0100007F"}] * 2
