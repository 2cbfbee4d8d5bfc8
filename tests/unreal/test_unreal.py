import gymnasium as gym
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext.checkpoint import ResumableCallback, resume
from sb3_ext.envs.wrappers import ObserveReward
from sb3_ext.unreal.replay import Steps
from sb3_ext.unreal.views import figures
from tests.algorithms import tiny
from tests.support import SignalAt, ToyEnv, differences, snapshot

AUXILIARY_TASKS = ("pixel_control", "reward_prediction", "value_replay")

NONE = {f"{task}_coef": 0 for task in AUXILIARY_TASKS}


def on_images(**overrides):
    return tiny("unreal", ToyEnv("image", "discrete", length=7), "CnnPolicy", **overrides)


def test_replay_gives_what_acting_gave(monkeypatch):
    model = tiny("unreal", make_vec_env("CartPole-v1", 3, env_kwargs=dict(max_episode_steps=7)))
    monkeypatch.setattr(model, "train", lambda: None)
    rollout = model.learn(60)._rollout
    steps = Steps.of(rollout)
    th.testing.assert_close(model.policy.summaries(steps), rollout.record["summary"])
    th.testing.assert_close(model.policy.summaries(steps.at(slice(2, 9))), rollout.record["summary"][2:9])
    assert th.equal(steps.last_action[1:], (steps.actions[:-1] + 1) * ~steps.dones[:-1])


@pytest.mark.parametrize("task", AUXILIARY_TASKS)
def test_each_task_is_logged_and_trains_the_shared_encoder_by_its_weight(task):
    models = [on_images(**NONE | {f"{task}_coef": coef}).learn(10) for coef in (1, 3)]
    logged = [name for name in AUXILIARY_TASKS if f"train/{name}_loss" in models[0].logger.name_to_value]
    assert logged == [task]
    assert any("features_extractor" in name for name in differences(*models))


def test_pixel_control_is_off_on_vectors():
    logged = tiny("unreal").learn(10).logger.name_to_value
    assert [f"train/{task}_loss" in logged for task in AUXILIARY_TASKS] == [False, True, True]


def test_rare_rewards_fill_half_of_the_samples_with_their_own_frames():
    replay = tiny("unreal").learn(100)._replay
    assert len(replay.rewards) == 30
    step = int((replay.age[2:, 0] >= 2).nonzero()[0]) + 2
    frames, rewards = replay._replace(rewards=(th.arange(30) == step).float()[:, None]).sample_rewards(1000)
    assert rewards.mean() == pytest.approx(0.5, abs=0.05)
    assert (frames[rewards > 0] == replay.observations[step - 2 : step + 1, 0]).all()


def test_images_and_the_last_reward_resume_exactly():
    def env():
        return ObserveReward(gym.wrappers.AddRenderObservation(gym.make("SB3Ext/TMaze-v0", length=1, render_mode="rgb_array")))

    unbroken = snapshot(tiny("unreal", env(), "MultiInputPolicy").learn(40))
    with pytest.raises(SystemExit):
        tiny("unreal", env(), "MultiInputPolicy").learn(40, [SignalAt(15), ResumableCallback(0, "run")])
    assert differences(unbroken, resumed := resume("run", env())) == []
    assert resumed.policy.image_key == "observation"


def test_the_last_reward_is_observed():
    env = ObserveReward(ToyEnv("dict", "discrete"))
    assert [obs["last_reward"].item() for obs in (env.reset()[0], env.step(0)[0])] == [0, 1]


def test_the_view_has_a_map_for_each_action():
    drawn = figures(on_images(), type("Options", (), {"n_episodes": 1}))
    assert [axes.images[0].get_array().shape for axes in drawn["pixel_control"].axes[:-1]] == [(9, 9)] * 3
