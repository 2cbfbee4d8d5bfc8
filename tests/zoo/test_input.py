"""Hyperparameters as people type them."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import rl_zoo3
import yaml
from rl_zoo3 import ALGOS
from stable_baselines3.common.monitor import load_results

from sb3_ext._registry import ALGORITHMS
from sb3_ext.cli import main
from sb3_ext.common.arguments import constructor_parameters
from sb3_ext.common.guards import NonFiniteError
from sb3_ext.common.yaml_files import read_mapping
from sb3_ext.zoo.hyperparams import checked
from sb3_ext.zoo.manager import ResumableManager
from sb3_ext.zoo.saved_runs import saved_settings
from tests.algorithms import CONTRACTS, IDLE
from tests.support import sb3_ext, zoo

TYPED = """\
# Réglages für das Pendel: τ = 0.005
Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 1e1
  learning_rate: {rate}
  buffer_size: {size}
  batch_size: 2e0
  tau: 5e-3
"""


def train(algo, monkeypatch, text, *more):
    Path("typed.yml").write_bytes(text if isinstance(text, bytes) else text.encode())
    flags = ["--algo", algo, "--env", "Pendulum-v1", "-conf", "typed.yml", "--eval-freq", -1, *more]
    zoo(monkeypatch, "train", *flags) if algo == "hmbsac" else sb3_ext("train", *flags)
    return ALGOS[algo].load(f"logs/{algo}/Pendulum-v1_1/Pendulum-v1.zip")


@pytest.mark.parametrize("algo", ["hmbsac", "sac"])
@pytest.mark.parametrize(
    ("rate", "at_a_quarter", "size"),
    [("1e-3", 1e-3, "1e6"), ("cos_0.001", 8.5355e-4, "!!float 1e6"), ("'1e-3'", 1e-3, "'1000000'")],
)
def test_numbers_and_schedules(algo, rate, at_a_quarter, size, monkeypatch):
    model = train(algo, monkeypatch, TYPED.format(rate=rate, size=size))
    assert model.lr_schedule(0.75) == pytest.approx(at_a_quarter, rel=1e-4)
    assert (model.num_timesteps, repr(model.buffer_size), repr(model.batch_size), model.tau) == (10, "1000000", "2", 0.005)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_line_ends_and_byte_order_marks(encoding):
    text = TYPED.format(rate="1e-3", size=5)
    Path("clean.yml").write_bytes(text.encode())
    Path("windows.yml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_mapping("windows.yml") == read_mapping("clean.yml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TYPED.format(rate="sqrt_0.1", size=5), "learning_rate='sqrt_0.1' is not a schedule"),
        (TYPED.format(rate=0.1, size=1.5), "buffer_size must be a whole number"),
        (TYPED.format(rate=0.1, size="1,000"), "buffer_size must be a whole number"),
        (TYPED.format(rate=0.1, size=5) + "  gamma: 0,99", "gamma must be a number"),
        (TYPED.format(rate=0.1, size=5) + "  gamma:", "gamma must be a number, got None"),
        (TYPED.format(rate=0.1, size=5) + "  gama: 0.9", "Did you mean 'gamma'"),
        (TYPED.format(rate=0.1, size=5) + "  tau: 0.9", "'tau' is given twice"),
        (TYPED.format(rate=0.1, size=5).replace("Pendulum", "pendulum"), "is spelt 'Pendulum-v1'"),
        (TYPED.format(rate=0.1, size=5).encode("cp1252", "replace"), "save it as UTF-8"),
        ("Pendulum-v1:\n\tpolicy: MlpPolicy", "not valid YAML"),
        (TYPED.format(rate=0.1, size=5).replace("MlpPolicy", ""), "must include policy"),
        ("", "is empty"),
    ],
)
@pytest.mark.parametrize("algo", ["hmbsac", "sac"])
def test_bad_input_names_its_cause_and_leaves_no_run_folder(algo, text, message, monkeypatch):
    with pytest.raises(ValueError, match=message):
        train(algo, monkeypatch, text)
    assert not list(Path().glob("logs/*/*"))


@pytest.mark.parametrize("algo", sorted(ALGOS.keys() - ALGORITHMS.keys()))
def test_the_zoos_own_files_pass_the_checks(algo):
    entries = read_mapping(Path(rl_zoo3.__file__).parent / "hyperparams" / f"{algo}.yml")
    for entry in entries.values():
        assert checked(entry, ALGOS[algo]).keys() == entry.keys()


@pytest.mark.parametrize(("name", "value"), [("beta", -1), ("start_state_fn", "torch.zeros")])
def test_a_model_that_fails_before_its_first_update_leaves_no_run_folder(name, value, monkeypatch):
    with pytest.raises(ValueError, match=name):
        train("hmbsac", monkeypatch, TYPED.format(rate=0.1, size=5), "--hyperparams", f"{name}:{value!r}", "learning_starts:3")
    assert not list(Path().glob("logs/*/*"))


@pytest.mark.parametrize("algo", sorted(ALGOS))
def test_every_default_can_be_typed(algo):
    flags = {"policy", "env", "seed", "verbose", "device", "tensorboard_log", "_init_setup_model"}
    defaults = {name: part.default for name, part in constructor_parameters(ALGOS[algo]).items() if name not in flags}
    given = {"base_policy": IDLE} if algo == "residual_sac" else {}
    entry = defaults | given | {"policy": "MlpLstmPolicy" if algo == "ppo_lstm" else "MlpPolicy", "n_timesteps": 1}
    Path("typed.yml").write_text(yaml.safe_dump({"default": entry}))
    env = CONTRACTS[algo].env if algo in CONTRACTS else "CartPole-v1" if "dqn" in algo else "Pendulum-v1"
    typed = ResumableManager(Namespace(), algo, env, "logs", config="typed.yml", eval_freq=-1).setup_experiment()[0]
    plain = ALGOS[algo](entry["policy"], env, **given)
    shown = [name for name in defaults if isinstance(getattr(plain, name, None), int | float | str)]
    shown = [name for name in shown if not callable(getattr(typed, name))]
    assert shown and [getattr(typed, name) for name in shown] == [getattr(plain, name) for name in shown]


def test_the_entrys_env_kwargs_reach_the_evaluation(monkeypatch):
    text = TYPED.format(rate=0.1, size=5) + "  env_kwargs: {max_episode_steps: 7}"
    train("hmbsac", monkeypatch, text, "--eval-freq", 10)
    assert np.load("logs/hmbsac/Pendulum-v1_1/evaluations.npz")["ep_lengths"].max() == 7


def test_stock_dqn_stops_at_a_nan_reward():
    wrapper = "env_wrapper:[{'gymnasium.wrappers.ClipReward': {'min_reward': float('nan')}}]"
    with pytest.raises(NonFiniteError, match="reward at step 1"):
        sb3_ext("train", "--algo", "dqn", "--env", "CartPole-v1", "-n", 50, "--hyperparams", wrapper)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--hyperparams", "learning_rate:lin_0.1"], "text needs quotes"),
        (["--hyperparams", "policy:MlpPolicy"], "text needs quotes"),
        (["--env-kwargs", "foo:1"], "unexpected keyword argument 'foo'"),
    ],
)
def test_a_mistake_on_the_command_line_gets_one_line(flags, message):
    with pytest.raises(SystemExit, match=f"^sb3-ext train: .*{message}.*$"):
        main(["train", "--algo", "pnn", "--env", "CartPole-v1", *flags])
    assert not list(Path().glob("logs/*/*"))


def test_new_env_kwargs_take_effect_in_a_warm_start():
    flags = ["train", "--algo", "a2c", "--env", "Pendulum-v1", "-n", 1, "--eval-episodes", 1]
    sb3_ext(*flags, "--hyperparams", "n_envs:1", "env_kwargs:dict(g=5.0, max_episode_steps=3)")
    sb3_ext(*flags, "-i", "logs/a2c/Pendulum-v1_1/Pendulum-v1.zip", "--hyperparams", "env_kwargs:dict(max_episode_steps=4)")
    run = Path("logs/a2c/Pendulum-v1_2")
    assert saved_settings(run / "Pendulum-v1")[1] == {"g": 5.0, "max_episode_steps": 4}
    assert load_results(str(run))["l"].max() == np.load(run / "evaluations.npz")["ep_lengths"].max() == 4
