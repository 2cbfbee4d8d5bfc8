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

from sb3_ext._registry import ALGORITHMS
from sb3_ext.demonstrations import record_demonstrations
from tests.algorithms import CONTRACTS, tiny, tiny_flags
from tests.support import sb3_ext

FOLDER = Path(__file__).parent.absolute() / "v1"


def observations(model):
    """Fixed ones, whatever the libraries' random generators do."""
    return np.sin(np.arange(20 * model.observation_space.shape[0], dtype=np.float32)).reshape(20, -1)


def save_model(name):
    model = tiny(name).learn(40)
    if name == "pnn":
        model.add_task(gym.make(CONTRACTS[name].env))
        model.learn(40)
    if name == "metricrl":
        model.export(FOLDER / "rules.json")
    model.save(FOLDER / name)
    np.save(FOLDER / name, model.predict(observations(model), deterministic=True)[0])


def save_run():
    with contextlib.suppress(SystemExit):
        flags = tiny_flags("hmbsac", normalize=True, callback=[{"tests.support.SignalAt": {"step": 31}}])
        sb3_ext("train", *flags, "-n", 60, "--eval-freq", -1)
    shutil.copy(
        "logs/hmbsac/Pendulum-v1_1/checkpoints/" + max(os.listdir("logs/hmbsac/Pendulum-v1_1/checkpoints"), key=len), FOLDER
    )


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
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in ALGORITHMS:
            if not (FOLDER / f"{name}.zip").exists():
                save_model(name)
        if not list(FOLDER.glob("*.ckpt")):
            save_run()
        if not (FOLDER / "swept").exists():
            save_sweep()
        if not (FOLDER / "demonstrations.npz").exists():
            env = make_vec_env("Pendulum-v1", seed=0, env_kwargs={"max_episode_steps": 10})
            record_demonstrations(tiny("mbsac"), env, 2).save(FOLDER / "demonstrations.npz")
