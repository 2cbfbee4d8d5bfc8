"""``sb3-ext train`` and ``resume`` on two workers."""

import os
import pkgutil
import runpy
import secrets
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from stable_baselines3 import DQN
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_ext import parallel
from sb3_ext.checkpoint import CheckpointError, resume
from sb3_ext.common.run_summary import read_summary
from sb3_ext.parallel import WorkerLostError, Workers, data_parallel
from tests.support import SignalAt, differences, logged, python, sb3_ext

RUN = "logs/td3/SB3Ext-ArmReach-v0_{}"


class SignalOne(SignalAt):
    def __init__(self, rank, **kwargs):
        super().__init__(**kwargs)
        self.rank = rank

    def _on_step(self):
        return dist.get_rank() != self.rank or super()._on_step()


def flags(**sent):
    callback = [{f"{__name__}.SignalOne": dict(step=350) | sent}] if sent else []
    small = dict(n_envs=2, batch_size=16, buffer_size=2000, noise_type="adaptive-param_0.2,ou_0.2", callback=callback)
    common = [
        "--algo",
        "td3",
        "--env",
        "SB3Ext/ArmReach-v0",
        "-conf",
        "shipped:arm_her",
        "--seed",
        0,
        "-n",
        480,
        "-tb",
        "runs",
    ]
    hyperparams = [f"{key}:{value!r}" for key, value in (small | dict(learning_starts=100)).items()]
    return ["train", *common, "--save-freq", 100, "--eval-freq", 240, "--eval-episodes", 1, "--hyperparams", *hyperparams]


def weights(number):
    return load_from_zip_file(f"{RUN.format(number)}/SB3Ext-ArmReach-v0.zip")[1]["policy"]


def as_under_torchrun(monkeypatch, *arguments):
    """This process is the leader. torchrun's own store would listen on every address, so this one takes its place."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    variables = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WORLD_SIZE=2, LOCAL_WORLD_SIZE=1, LOCAL_RANK=0, RANK=0)
    with monkeypatch.context() as patch:
        patch.setenv("SB3_EXT_WORKER_KEY", secrets.token_hex())
        for name, value in (variables | dict(TORCHELASTIC_RUN_ID="test", TORCHELASTIC_USE_AGENT_STORE=True)).items():
            patch.setenv(name, str(value))
        command = [sys.executable, "-m", "sb3_ext.cli", *map(str, arguments)]
        with subprocess.Popen(command, env=os.environ | {"RANK": "1"}) as other:
            try:
                sb3_ext(*arguments)
                assert other.wait(60) == 0
            finally:
                other.kill()
    del store


@pytest.mark.filterwarnings("error:The resume is not bit-exact")
def test_a_dead_worker_ends_the_run_and_it_resumes_exactly(monkeypatch):
    with pytest.raises(WorkerLostError, match=f"Worker 1 was killed by signal {int(signal.SIGKILL)}"):
        sb3_ext(*flags(rank=1, name="SIGKILL"), "--n-workers", 2)
    with pytest.raises(CheckpointError, match=r"by 2 worker\(s\), and cannot be resumed by 3"):
        sb3_ext("resume", RUN.format(1), "--n-workers", 3)
    with pytest.raises(CheckpointError, match="several workers"):
        resume(RUN.format(1), "SB3Ext/ArmReach-v0")
    sb3_ext("resume", RUN.format(1))
    as_under_torchrun(monkeypatch, *flags())
    assert differences(weights(1), weights(2)) == []
    assert read_summary(Path(RUN.format(1)))["num_timesteps"] == 480
    assert len(list(Path("logs/td3").iterdir())) == 2
    assert [[step for step, _ in logged(run)["eval/mean_reward"]] for run in Path("runs").glob("*/*")] == [[240, 480]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_signal_to_either_worker_saves_and_stops_both(rank, monkeypatch):
    with pytest.raises(SystemExit, match="143"):
        sb3_ext(*flags(rank=rank), "--n-workers", 2)
    assert Path(RUN.format(1), "checkpoints/step_352.ckpt").exists()
    as_under_torchrun(monkeypatch, "resume", RUN.format(1))
    sb3_ext(*flags(), "--n-workers", 2)
    assert differences(weights(1), weights(2)) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--algo", "hmbsac", "--n-workers", 2], "HMBSAC cannot train on several workers"),
        (["--algo", "sac", "--n-workers", 0], "--n-workers must be an integer of at least 1"),
        pytest.param(["--algo", "tqc", "--n-workers", 2], "TQC cannot train", marks=pytest.mark.slow),
        pytest.param(["--algo", "sac", "--n-workers", 2, "-optimize"], "-optimize cannot", marks=pytest.mark.slow),
    ],
)
def test_refusals_leave_no_folder(arguments, message):
    with pytest.raises(ValueError, match=message):
        sb3_ext("train", "--env", "Pendulum-v1", *arguments)
    assert not Path("logs").exists()


def test_dqn_cannot_train_by_episodes():
    with pytest.raises(ValueError, match="train_freq must count steps"):
        data_parallel(DQN("MlpPolicy", "CartPole-v1", buffer_size=10, train_freq=(1, "episode")), Workers(0, 2, 2))


def test_a_pytorch_without_distributed_trains_alone_and_says_why_not_more(monkeypatch):
    monkeypatch.setattr(dist, "is_available", lambda: False)
    for name in ("Store", "FileStore", "PrefixStore", "init_process_group", "is_torchelastic_launched", "is_gloo_available"):
        monkeypatch.delattr(dist, name)
    for module in pkgutil.iter_modules(parallel.__path__, "sb3_ext.parallel."):
        runpy.run_path(sys.modules[module.name].__file__)
    command = ["train", "--algo", "a2c", "--env", "CartPole-v1", "-n", 40, "--eval-freq", -1]
    sb3_ext(*command)
    assert read_summary(Path("logs/a2c/CartPole-v1_1"))["num_timesteps"] == 40
    with pytest.raises(RuntimeError, match="this build of PyTorch leaves out"):
        sb3_ext(*command, "--n-workers", 2)


@pytest.mark.slow
def test_subprocess_environments_under_a_long_temporary_folder():
    (folder := Path("t" * 100).absolute()).mkdir()
    command = "train --algo a2c --env CartPole-v1 -n 20 --eval-freq -1 --vec-env subproc --n-workers 2 --hyperparams n_envs:1"
    python("-m", "sb3_ext.cli", *command.split(), env=os.environ | {"TMPDIR": str(folder)})
    assert read_summary(Path("logs/a2c/CartPole-v1_1"))["num_timesteps"] == 20
