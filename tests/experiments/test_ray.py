import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ext.experiments import jobs, runners
from tests.experiments.test_sweep import SWEEP, model, write
from tests.support import differences, python, sb3_ext


class KillsItsRayWorker(BaseCallback):
    """The worker is the parent of the run's process."""

    def _on_step(self):
        if self.num_timesteps == 130 and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(1)
        return True


@pytest.fixture
def ray_address(tmp_path, monkeypatch):
    """A one-node Ray that stays on 127.0.0.1."""
    pytest.importorskip("ray")
    # Without this file in the home folder, Ray queries cloud metadata services even with usage reporting off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # With reporting off it still reports that much, unless it has no address to send to.
    monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", "")
    # Despite its name, this is what keeps Ray from taking the machine's outward address, on Linux too.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    ray = Path(sys.executable).with_name("ray")
    subprocess.run([ray, "get-auth-token", "--generate"], check=True, capture_output=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # A short path, for Ray's Unix sockets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        options = f"--port {port} --num-cpus 1 --num-gpus 0 --object-store-memory 80000000 --temp-dir {folder}"
        command = f"start --head --block --node-ip-address 127.0.0.1 --include-dashboard false --disable-usage-stats {options}"
        with subprocess.Popen(
            [ray, *command.split()],
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
            # As a script does for what it starts in the background.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),
        ) as head:
            try:
                assert any("Ray runtime started" in line for line in head.stdout)
                yield f"127.0.0.1:{port}"
            finally:
                head.terminate()
                head.communicate()


STOPS_THE_SWEEP = """
import os, pathlib, signal, time
from stable_baselines3.common.callbacks import BaseCallback

class Stop(BaseCallback):
    def _on_step(self):
        if self.num_timesteps == 50:
            os.kill(int(pathlib.Path("pid").read_text()), signal.SIGTERM)
            while signal.getsignal(signal.SIGTERM).received is None:
                time.sleep(0.05)
        return True
"""


@pytest.mark.slow
def test_a_lost_workers_job_resumes_and_a_stopped_sweep_saves_its_job(ray_address):
    write(SWEEP + "variants: {lost: {hyperparams: {callback: tests.experiments.test_ray.KillsItsRayWorker}}, plain: }")
    assert python("-m", "sb3_ext.cli", "sweep", "sweep.yml", "--ray", ray_address).stdout.count("done") == 2
    assert "at step 132 of 200" in Path("logs/sweep/CartPole-v1/dqn-lost/seed_4/output.txt").read_text()
    assert differences(model("lost"), model("plain")) == []

    # From another folder than the cluster's, with a module and a file that only it has.
    Path("mine").mkdir()
    Path("mine/stopper.py").write_text(STOPS_THE_SWEEP)
    Path("mine/sweep.yml").write_text(SWEEP + "variants: {stopped: {hyperparams: {callback: stopper.Stop}}}")
    with subprocess.Popen(
        [sys.executable, "-m", "sb3_ext.cli", "sweep", "sweep.yml", "--ray", ray_address], cwd="mine"
    ) as sweep:
        Path("mine/pid").write_text(str(sweep.pid))
        try:
            assert sweep.wait(200) != 0
        finally:
            sweep.kill()
    assert list(Path("mine/logs").rglob("step_52.ckpt"))


def test_each_job_reserves_what_it_uses_and_sees_no_other_gpu(monkeypatch):
    ray, reserved, shown = MagicMock(), [], []
    ray.nodes.return_value = [{"Alive": True, "Resources": {"CPU": 4}}, {"Alive": False, "Resources": {"CPU": 4, "GPU": 1}}]
    ray.wait = lambda references: (references[:1], [])
    ray.get.return_value = None

    def options(**needs):
        reserved.append((needs["num_cpus"], needs["num_gpus"]))
        return SimpleNamespace(remote=lambda job, *folders: runners._ray_task(job, *folders) and job.name)

    def popen(command, env, **_):
        shown.append(env["CUDA_VISIBLE_DEVICES"])
        return SimpleNamespace(poll=lambda: 1, returncode=1)

    ray.remote()().options = options
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr(subprocess, "Popen", popen)
    monkeypatch.setattr(jobs, "code_in_use", lambda: {"version": "0", "commit": "0"})
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with pytest.warns(UserWarning, match=r"need 1 CPU\(s\) and 1 GPU") as caught:
        sb3_ext("sweep", write(SWEEP + "variants: {plain: , many: {n_workers: 4}, gpu: {device: cuda}}"), "--ray", "mock")
    assert (reserved, shown, len(caught)) == ([(1, 0), (4, 0), (1, 1)], ["", "", "3"], 1)
    with pytest.raises(ValueError, match="Ray chooses the GPU"):
        sb3_ext("sweep", write(SWEEP + "device: cuda:1"), "--ray", "mock")


def test_ray_is_never_started_for_the_user():
    with pytest.raises(ValueError, match="address of a running cluster"):
        sb3_ext("sweep", write(SWEEP), "--ray", "local")
