"""Writes the stored files that are missing: ``python -m tests.stored.make``.

Each is what a user of that release has on disk, so none is ever rewritten. A new format version gets a new folder.
"""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext import HMBSAC
from sb3_ext._registry import ALGORITHMS
from sb3_ext.checkpoint.store import CheckpointStore
from sb3_ext.common.schedules import CosineSchedule, ExponentialSchedule, PiecewiseSchedule
from sb3_ext.demonstrations import record_demonstrations
from sb3_ext.envs import sparse_pendulum
from sb3_ext.hmbsac import termination_fns
from tests.algorithms import CONTRACTS, tiny, tiny_flags
from tests.support import sb3_ext

FOLDER = Path(__file__).parent.absolute() / "v1"
FOLDER_2 = FOLDER.with_name("v2")
FOLDER_3 = FOLDER.with_name("v3")
FOLDER_4 = FOLDER.with_name("v4")


def observations(model):
    """Fixed ones, whatever the libraries' random generators do."""
    return np.sin(np.arange(20 * model.observation_space.shape[0], dtype=np.float32)).reshape(20, -1)


def save_model(name, folder=FOLDER):
    model = tiny(name).learn(40)
    if name == "pnn":
        model.add_task(gym.make(CONTRACTS[name].env))
        model.learn(40)
    if name == "metricrl":
        model.export(folder / "rules.json")
    model.save(folder / name)
    np.save(folder / name, model.predict(observations(model), deterministic=True)[0])


def models_that_name_classes():
    """Between them and the plain models, every class or function of ours whose module path can be in a saved file."""
    schedules = dict(
        learning_rate=CosineSchedule(1e-3, 1e-4),
        beta=ExponentialSchedule(1, 0.1),
        real_ratio=PiecewiseSchedule([(0, 0.5), (1, 0.1)]),
    )
    functions = dict(termination_fn=termination_fns.never, reward_fn=sparse_pendulum.reward)
    return {
        "hmbsac_schedules": lambda: tiny("hmbsac", start_state_fn=sparse_pendulum.start_states, **schedules, **functions),
        "hmbsac_gp": lambda: tiny("hmbsac", model_type="gp", model_kwargs=dict(n_inducing=4)),
        "hmbsac_defaults": lambda: HMBSAC("MlpPolicy", "Pendulum-v1", model_kwargs=dict(net_arch=[4]), seed=0),
    }


def save_named_classes():
    for name, build in models_that_name_classes().items():
        if not (FOLDER / f"{name}.zip").exists():
            model = build().learn(40)
            model.save(FOLDER / name)
            np.save(FOLDER / name, model.predict(observations(model), deterministic=True)[0])
    if not (FOLDER / "hmbsac_policy.pth").exists():
        HMBSAC.load(FOLDER / "hmbsac").policy.save(FOLDER / "hmbsac_policy.pth")
    for name in ("rainbow", "option_critic"):
        if not (FOLDER / f"{name}_buffer.pkl").exists():
            tiny(name, buffer_size=50).learn(40).save_replay_buffer(FOLDER / f"{name}_buffer.pkl")


def save_run(folder=FOLDER):
    with contextlib.suppress(SystemExit):
        flags = tiny_flags("hmbsac", normalize=True, callback=[{"tests.support.SignalAt": {"step": 31}}])
        sb3_ext("train", *flags, "-n", 60, "--eval-freq", -1)
    shutil.copy(CheckpointStore("logs/hmbsac/Pendulum-v1_1").paths()[-1], folder)
    shutil.rmtree("logs")
    Path("signalled_31").unlink()


def save_sweep():
    sweep = "{algos: [a2c], envs: [CartPole-v1], seeds: [0], n_timesteps: 80, eval_freq: 40, eval_episodes: 2}\n"
    (FOLDER / "sweep.yml").write_text(sweep)
    sb3_ext("sweep", FOLDER / "sweep.yml", "-f", "swept")
    sb3_ext("report", "swept", "--save", FOLDER / "results.json")
    for path in Path("swept").rglob("*"):
        if path.name in ("job.json", "summary.json", "evaluations.npz"):
            (FOLDER / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, FOLDER / path)


if __name__ == "__main__":
    for folder in (FOLDER, FOLDER_2, FOLDER_3, FOLDER_4):
        folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in ALGORITHMS:
            if not any((folder / f"{name}.zip").exists() for folder in (FOLDER_2, FOLDER_3, FOLDER_4)):
                save_model(name, FOLDER_4)
        for name in ("hmbsac", "mbsac"):
            if not (FOLDER_3 / f"{name}.zip").exists():
                save_model(name, FOLDER_3)
        save_named_classes()
        for folder in (FOLDER, FOLDER_2, FOLDER_3):
            if not list(folder.glob("*.ckpt")):
                save_run(folder)
        if not (FOLDER / "swept").exists():
            save_sweep()
        if not (FOLDER / "demonstrations.npz").exists():
            env = make_vec_env("Pendulum-v1", seed=0, env_kwargs={"max_episode_steps": 10})
            record_demonstrations(tiny("mbsac"), env, 2).save(FOLDER / "demonstrations.npz")
