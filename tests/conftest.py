import gc
import multiprocessing
import os

import pytest
import torch as th

os.environ["OMP_NUM_THREADS"] = "1"
th.set_num_threads(1)
for absent in (device for device in (th.cuda, th.xpu) if not device.is_available()):
    # At every seeding, PyTorch would format the whole stack for the day that the device is started.
    absent.manual_seed_all = lambda seed: None
# Every worker of every SubprocVecEnv would otherwise import torch anew.
multiprocessing.set_forkserver_preload(["stable_baselines3", "sb3_ext.checkpoint", "tests.support"])


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Every test runs in an empty folder, from which child processes can still import the test helpers."""
    monkeypatch.setenv("PYTHONPATH", os.path.dirname(os.path.dirname(__file__)))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.chdir(tmp_path)
    th.manual_seed(0)


def pytest_collection_finish():
    # Every full collection of garbage would walk all that the libraries have imported, for a third of a second.
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption("--seeds", nargs="+", type=int, default=[0], help="run each learning test on these seeds")


def pytest_generate_tests(metafunc):
    if "learning_seed" in metafunc.fixturenames:
        metafunc.parametrize("learning_seed", metafunc.config.getoption("seeds"))
