import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env

from tests.algorithms import CONTRACTS, OFF_POLICY, STEPPING, inputs, tiny
from tests.support import ROOT, ToyEnv, logged


def test_evaluation_checkpoints_and_progress_bar(name):
    evaluation = callbacks.EvalCallback(
        make_vec_env(CONTRACTS[name].env), n_eval_episodes=1, eval_freq=20, best_model_save_path=".", log_path="."
    )
    model = tiny(name).learn(40, [evaluation, callbacks.CheckpointCallback(20, ".")], progress_bar=True)
    assert evaluation.evaluations_timesteps == [20, 40]
    assert Path("best_model.zip").is_file()
    assert type(model).load("rl_model_20_steps").num_timesteps == 20


def test_stop_callbacks(name):
    stop = callbacks.StopTrainingOnRewardThreshold(-1e9)
    evaluation = callbacks.EvalCallback(make_vec_env(CONTRACTS[name].env), stop, n_eval_episodes=1, eval_freq=25)
    assert tiny(name).learn(1000, evaluation).num_timesteps == 25
    if name in STEPPING:
        model = tiny(name, ToyEnv(action=CONTRACTS[name].actions[0]))
        assert model.learn(1000, callbacks.StopTrainingOnMaxEpisodes(3)).num_timesteps == 30


@pytest.mark.parametrize("name", STEPPING)
def test_the_step_at_which_a_callback_stops_is_kept_and_training_goes_on_from_it(name):
    env, seen = gym.make(CONTRACTS[name].env, max_episode_steps=7), []
    model = tiny(name, env)
    model.learn(100, lambda step, _: seen.append(step["new_obs"].copy()) or len(seen) < 14)
    assert len(model.ep_info_buffer) == 2
    np.testing.assert_array_equal(model._last_obs, seen[-1])
    model.learn(10, reset_num_timesteps=False)
    if name in OFF_POLICY:
        assert model.replay_buffer.size() == model.num_timesteps
        np.testing.assert_array_equal(model.replay_buffer.observations[14], seen[-1])


def test_tensorboard_has_the_documented_tags_and_follows_the_schedule(name):
    env = ToyEnv(action=CONTRACTS[name].actions[0])
    model = tiny(name, env, learning_rate="lin_0.01", tensorboard_log="tb").learn(100, log_interval=1)
    curves = logged(Path("tb", f"{type(model).__name__}_1"))

    pages = sorted((ROOT / "docs").glob(CONTRACTS[name].doc_page.replace(".md", "*.md")))
    section = "".join(page.read_text(encoding="utf-8") for page in pages).split("## TensorBoard")[1].split("\n##")[0]
    rows = [row for row in section.splitlines() if re.findall(r"(\w+) only\b", row) in ([], [type(model).__name__])]
    assert set(re.findall(r"`(\w+/\w+)`", "\n".join(rows))) == {re.sub(r"_\d+$", "_N", tag) for tag in curves}
    for step, rate in curves["train/learning_rate"]:
        assert rate == pytest.approx(0.01 * (1 - step / 100), abs=0.0011)


@pytest.mark.parametrize("name", STEPPING)
def test_continuing_keeps_the_schedule_and_the_curve(name):
    env = ToyEnv(action=CONTRACTS[name].actions[0])
    model = tiny(name, env, learning_rate="lin_0.01_0.001", tensorboard_log="tb").learn(40, log_interval=1)
    model.save("model")
    tiny(name, tensorboard_log="tb").learn(2, log_interval=None)
    model.learn(40, log_interval=1, reset_num_timesteps=False)
    type(model).load("model", env, **inputs(name, env)).learn(40, log_interval=1, reset_num_timesteps=False)

    own, other, loaded = (logged(folder) for folder in sorted(Path("tb").iterdir()))
    assert [step for step, _ in own["rollout/ep_rew_mean"]] == list(range(10, 90, 10))
    assert other == {}
    assert [step for step, _ in loaded["rollout/ep_rew_mean"]] == [50, 60, 70, 80]
    for curves in (own, loaded):
        assert [rate for step, rate in curves["train/learning_rate"] if step > 50] == pytest.approx([0.001] * 3)
