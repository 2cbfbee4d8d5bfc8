"""Stock algorithms: SIGTERM, then resume, ends on the very weights of an unbroken run."""

import functools
import pickle
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.mujoco.inverted_pendulum_v5 import InvertedPendulumEnv
from rl_zoo3 import ALGOS
from stable_baselines3 import A2C, DQN, SAC, HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor

from sb3_ext.checkpoint import CheckpointError, ResumableCallback, resume
from sb3_ext.checkpoint.environments import capture_env, restore_env
from sb3_ext.checkpoint.store import CheckpointStore
from tests.algorithms import tiny
from tests.support import SignalAt, ToyEnv, differences, python, sb3_ext, snapshot

SMALL = dict(policy_kwargs=dict(net_arch=[8]), learning_rate="lin_0.01", batch_size=8)
OFF_POLICY = SMALL | dict(learning_starts=20, buffer_size=70)
ON_POLICY = SMALL | dict(n_steps=16, n_epochs=2, n_envs=2)
CASES = {
    "sac": ("sac", "Pendulum-v1", OFF_POLICY | dict(normalize=True, n_envs=2)),
    "sac-gsde": ("sac", "Pendulum-v1", OFF_POLICY | dict(use_sde=True, train_freq=4)),
    "sac-mujoco": ("sac", "Hopper-v5", OFF_POLICY | dict(n_steps=3)),
    "td3": ("td3", "Pendulum-v1", OFF_POLICY | dict(noise_type="ornstein-uhlenbeck", noise_std=0.3, n_envs=2)),
    "dqn": (
        "dqn",
        "CartPole-v1",
        OFF_POLICY | dict(train_freq=3, gradient_steps=1, target_update_interval=17, exploration_fraction=0.9),
    ),
    "qrdqn": ("qrdqn", "CartPole-v1", OFF_POLICY | dict(train_freq=3, gradient_steps=1)),
    "crossq": ("crossq", "Pendulum-v1", OFF_POLICY),
    "a2c": ("a2c", "CartPole-v1", dict(n_envs=2)),
    "trpo": ("trpo", "CartPole-v1", SMALL | dict(n_steps=16, n_envs=2, n_critic_updates=1)),
    "tqc": ("tqc", "Pendulum-v1", OFF_POLICY),
    "ppo": ("ppo", "CartPole-v1", ON_POLICY | dict(normalize=True, frame_stack=2)),
    "ppo-gsde": ("ppo", "Pendulum-v1", ON_POLICY),
    "ppo_lstm": (
        "ppo_lstm",
        "Pendulum-v1",
        ON_POLICY | dict(policy="MlpLstmPolicy", policy_kwargs=dict(net_arch=[8], lstm_hidden_size=4)),
    ),
}


def settings(**more):
    """For a constructor, with ``policy_kwargs`` of its own, since SB3 writes into them."""
    return OFF_POLICY | dict(learning_rate=0.01, policy_kwargs=dict(net_arch=[8]), seed=0) | more


def flags(case, *more, **hyperparams):
    algo, env, shared = CASES[case]
    typed = [f"{key}:{value!r}" for key, value in (shared | hyperparams).items()]
    return [
        "train",
        "--algo",
        algo,
        "--env",
        env,
        "--seed",
        3,
        "-n",
        110,
        "--verbose",
        0,
        "--eval-freq",
        -1,
        *more,
        "--hyperparams",
        *typed,
    ]


def final(case, run):
    algo, env, _ = CASES[case]
    return ALGOS[algo].load(f"logs/{algo}/{env}_{run}/{env}.zip")


def signal_at(step, **options):
    return {"tests.support.SignalAt": {"step": step, **options}}


@pytest.mark.parametrize("case", CASES)
def test_stopped_twice(case):
    algo, env, _ = CASES[case]
    arguments = flags(case, callback=[signal_at(9), signal_at(61)])
    for command in (arguments, ["resume", f"logs/{algo}/{env}_1"]):
        with pytest.raises(SystemExit) as stop:
            sb3_ext(*command)
        assert stop.value.code == 143
    sb3_ext("resume", f"logs/{algo}/{env}_1")
    sb3_ext(*arguments)
    assert differences(final(case, 1), final(case, 2)) == []


@pytest.mark.parametrize(("name", "exit_code"), [("SIGTERM", 143), pytest.param("SIGINT", 0, marks=pytest.mark.slow)])
def test_a_signal_to_the_whole_process_group_with_subprocess_environments(name, exit_code):
    arguments = flags("sac", "--vec-env", "subproc", "--eval-freq", -1, callback=[signal_at(55, name=name, group=True)])
    result = python("-m", "sb3_ext.cli", *arguments, check=False)
    assert result.returncode == exit_code, result.stderr
    assert f"{name}: saved step 56" in result.stdout
    sb3_ext("resume", "logs/sac/Pendulum-v1_1")
    sb3_ext(*arguments)
    assert differences(final("sac", 1), final("sac", 2)) == []


def test_ars_resumes_from_its_own_weights():
    with pytest.raises(SystemExit):
        hyperparams = ["n_delta:2", "learning_rate:0.1", f"callback:{[signal_at(100)]}"]
        sb3_ext(
            "train",
            "--algo",
            "ars",
            "--env",
            "CartPole-v1",
            "--seed",
            0,
            "-n",
            10_000,
            "--eval-freq",
            -1,
            "--hyperparams",
            *hyperparams,
        )
    model = resume(
        "logs/ars/CartPole-v1_1",
        make_vec_env("CartPole-v1"),
        total_timesteps=CheckpointStore("logs/ars/CartPole-v1_1").claim_latest().manifest["num_timesteps"],
    )
    assert model.weights.abs().sum() > 0
    np.testing.assert_array_equal(model.weights, model.policy.parameters_to_vector())
    sb3_ext("resume", "logs/ars/CartPole-v1_1", "-n", model.num_timesteps + 1)
    assert Path("logs/ars/CartPole-v1_1/summary.json").is_file()


@pytest.mark.parametrize("algorithm", [DQN, SAC])
def test_her(algorithm):
    def env():
        return make_vec_env(lambda: BitFlippingEnv(5, continuous=algorithm is SAC), 2, seed=0)

    def model():
        return algorithm("MultiInputPolicy", env(), **settings(replay_buffer_class=HerReplayBuffer))

    unbroken = snapshot(model().learn(120))
    with pytest.raises(SystemExit):
        model().learn(120, [SignalAt(43), ResumableCallback(0, "run")])
    assert differences(unbroken, resume("run", env())) == []


def test_extending_a_finished_run_equals_one_long_run(capsys):
    def model():
        return SAC("MlpPolicy", "Pendulum-v1", **settings(use_sde=True))

    long_run = snapshot(model().learn(80))
    model().learn(40, ResumableCallback(0, "run"))
    assert resume("run", gym.make("Pendulum-v1")).num_timesteps == 40
    assert "is finished, at step 40" in capsys.readouterr().out
    assert differences(long_run, resume("run", gym.make("Pendulum-v1"), total_timesteps=80)) == []


@pytest.mark.parametrize(
    "env_id",
    ["Ant-v5", "Humanoid-v5", "Reacher-v5", "Pusher-v5", "Acrobot-v1", "MountainCar-v0", "FrozenLake-v1", "SB3Ext/Point-v0"],
)
def test_environment_state(env_id):
    def build():
        env = VecMonitor(DummyVecEnv([lambda: gym.make(env_id, max_episode_steps=12)]))
        return env if env_id.startswith("Frozen") else VecFrameStack(env, 2)

    first, second = build(), build()
    actions = [np.array([first.action_space.sample()]) for _ in range(40)]
    first.reset()
    for action in actions[:17]:
        first.step(action)
    state = capture_env(first)
    assert restore_env(second, pickle.loads(pickle.dumps(state))) == []
    for action in actions[17:]:
        np.testing.assert_equal(second.step(action)[:3], first.step(action)[:3])


class KeepsViews(InvertedPendulumEnv):
    def __init__(self):
        super().__init__()
        self.positions, self.parts, self.cart = self.data.qpos, {"pole": self.data.qvel[1:]}, self.data.body("cart")
        self.history = np.zeros(3)
        self.newest = self.history[-1:]

    def _get_obs(self):
        self.history += 1
        return np.array([self.positions[0], self.parts["pole"][0], self.cart.xpos[0], self.newest[0]])


class KeepsAViewOfItsTask(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.speed = env.unwrapped.data.qvel[:1]

    def observation(self, obs):
        return obs + self.speed


def test_views_of_arrays_go_on_moving():
    first, second = (DummyVecEnv([lambda: KeepsAViewOfItsTask(KeepsViews())]) for _ in range(2))
    push = np.full((1, 1), 0.1)
    first.reset()
    first.step(push)
    state = pickle.loads(pickle.dumps(capture_env(first)))
    assert restore_env(second, state) == []
    np.testing.assert_array_equal(second.step(push)[0], first.step(push)[0])


class SavingEnv(ToyEnv):
    def get_checkpoint_state(self):
        return self.age, self.observation_space

    def set_checkpoint_state(self, state):
        self.age, self.observation_space = state


class CountsRollouts(BaseCallback):
    count = 0

    def _on_rollout_start(self):
        self.count += 1

    def _on_step(self):
        return True


def toy_sac(env):
    return SAC("MlpPolicy", env, **settings())


def test_a_users_environment_and_callback_resume_exactly():
    unbroken, counter = snapshot(toy_sac(SavingEnv()).learn(50)), CountsRollouts()
    with pytest.raises(KeyboardInterrupt):
        toy_sac(SavingEnv()).learn(50, [SignalAt(34, "SIGINT"), CountsRollouts(), ResumableCallback(0, "run")])
    assert differences(unbroken, resume("run", SavingEnv(), counter)) == []
    assert (counter.count, counter.n_calls) == (50, 50)


def test_an_unknown_environment_is_reset_and_its_episode_closed():
    with pytest.raises(SystemExit):
        toy_sac(ToyEnv()).learn(50, [SignalAt(34), ResumableCallback(0, "run")])
    with pytest.warns(UserWarning, match="not bit-exact: the state of ToyEnv") as caught:
        buffer = resume("run", ToyEnv()).replay_buffer
    assert len(caught) == 1
    assert np.flatnonzero(buffer.dones).tolist() == np.flatnonzero(buffer.timeouts).tolist() == [9, 19, 29, 33, 43]
    assert not np.array_equal(buffer.observations[0], buffer.observations[34])


class Smoother:
    def __init__(self, rate):
        self.rate, self.level = rate, 0.0

    def __call__(self, reward):
        self.level += self.rate * (float(reward) - self.level)
        return reward + self.level

    def in_closure(self):
        return lambda reward: self(reward)


@pytest.mark.parametrize("rate", [0.0, 0.1])
@pytest.mark.parametrize("form", [lambda f: f, lambda f: f.__call__, Smoother.in_closure, functools.partial])
@pytest.mark.parametrize("holder", ["TransformReward", "ConvertCallback"])
def test_state_inside_a_function_is_reported_and_none_is_made_up(rate, form, holder, recwarn):
    def parts():
        env, smooth = gym.make("Pendulum-v1"), form(Smoother(rate))
        if holder == "TransformReward":
            return gym.wrappers.TransformReward(env, smooth), []
        return env, [ConvertCallback(lambda *_: bool(smooth(1.0)))]

    env, callbacks = parts()
    A2C("MlpPolicy", env).learn(5, [*callbacks, ResumableCallback(0, "run")])
    resume("run", *parts(), total_timesteps=10)
    assert [holder in str(w.message) for w in recwarn if "bit-exact" in str(w.message)] == [True] * (rate > 0)


def test_a_run_ended_by_a_callback_counts_as_finished():
    toy_sac(SavingEnv()).learn(1000, [StopTrainingOnMaxEpisodes(2), ResumableCallback(0, "run")])
    assert resume("run", SavingEnv()).num_timesteps == 20


def test_another_environment_or_another_run_is_refused():
    toy_sac("Pendulum-v1").learn(5, ResumableCallback(0, "run"))
    with pytest.raises(CheckpointError, match="Resume with the same environment"):
        resume("run", make_vec_env("Pendulum-v1", 2))
    with pytest.raises(CheckpointError, match="another run's checkpoints"):
        toy_sac("Pendulum-v1").learn(5, ResumableCallback(0, "run"))
    assert sorted(path.name for path in Path("run").glob("*/*.ckpt")) == ["step_0.ckpt", "step_5.ckpt"]


@pytest.mark.parametrize("algorithm", ["sac", "a2c", "bc"])
@pytest.mark.parametrize("place", ["_on_training_start", "_on_rollout_start", "_on_step", "_on_training_end", "dump"])
def test_ctrl_c_works_again_after_training_has_crashed(algorithm, place, request):
    # A shell starts a background job with Ctrl-C ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    before = signal.getsignal(signal.SIGTERM)
    model = {"sac": lambda: toy_sac(ToyEnv(length=2)), "a2c": lambda: A2C("MlpPolicy", ToyEnv()), "bc": lambda: tiny("bc")}
    model, crash, saver = model[algorithm](), CountsRollouts(), ResumableCallback(0, "run")
    model.set_logger(Logger(None, []))
    setattr(model.logger if place == "dump" else crash, place, lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.learn(5, [crash, saver] if place == "_on_training_end" else [saver, crash], log_interval=1)
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGTERM) == before
