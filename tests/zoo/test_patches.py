"""Registration, and each thing about the Zoo's internals that it and the manager rely on."""

import argparse
import inspect
import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from rl_zoo3 import exp_manager, hyperparams_opt, utils
from rl_zoo3.exp_manager import ExperimentManager

from sb3_ext._registry import ALGORITHMS
from sb3_ext.zoo import register
from sb3_ext.zoo.manager import ResumableManager
from tests.support import ROOT, python

IS_REGISTERED = "import gymnasium, rl_zoo3; print('hmbsac' in rl_zoo3.ALGOS, 'SB3Ext/Point-v0' in gymnasium.registry)"


def test_register_is_idempotent_and_fills_the_tables_that_the_zoo_reads():
    register()
    before = dict(utils.ALGOS)
    register()
    assert before == utils.ALGOS
    for table in (exp_manager.ALGOS, exp_manager.HYPERPARAMS_SAMPLER, hyperparams_opt.HYPERPARAMS_CONVERTER):
        assert ALGORITHMS.keys() <= table.keys()


def test_only_our_algorithms_get_our_manager():
    class Theirs(ExperimentManager):
        pass

    def manager(cls, algo):
        return cls(argparse.Namespace(), algo, "Pendulum-v1", "logs")

    assert type(manager(ExperimentManager, "sac")) is ExperimentManager
    assert type(manager(Theirs, "hmbsac")) is Theirs
    assert type(manager(ExperimentManager, "hmbsac")) is ResumableManager
    assert Path(manager(ExperimentManager, "hmbsac").config) == ALGORITHMS["hmbsac"].hyperparams


def test_another_plugins_algorithm_keeps_its_name(monkeypatch):
    class Theirs:
        pass

    monkeypatch.setitem(utils.ALGOS, "bc", Theirs)
    monkeypatch.setitem(hyperparams_opt.HYPERPARAMS_SAMPLER, "bc", print)
    with pytest.warns(UserWarning, match=r"--algo bc stays .*Theirs\. Import sb3_ext\.BC"):
        register()
    assert (utils.ALGOS["bc"], hyperparams_opt.HYPERPARAMS_SAMPLER["bc"]) == (Theirs, print)
    assert type(ExperimentManager(argparse.Namespace(), "bc", "Pendulum-v1", "logs")) is ExperimentManager
    assert Path(ResumableManager(argparse.Namespace(), "bc", "Pendulum-v1", "logs").config) != ALGORITHMS["bc"].hyperparams


def test_the_manager_overrides_methods_that_the_zoo_still_has():
    assert list(inspect.signature(ExperimentManager.__init__).parameters)[:3] == ["self", "args", "algo"]
    own = {"__init__", "_move_to", "_read_with_overrides", "_starts_from_clone", "_remove_folder", "_new_saver"}
    own |= {"_build", "_from_flags"}
    for name, _ in inspect.getmembers(ResumableManager, inspect.isfunction):
        if name in vars(ResumableManager) and name not in own:
            ours, theirs = (inspect.signature(getattr(cls, name)) for cls in (ResumableManager, ExperimentManager))
            assert list(ours.parameters) == list(theirs.parameters), name


@pytest.mark.parametrize(
    "first",
    ["import importlib.util; importlib.util.find_spec('rl_zoo3')", "import sb3_ext.zoo.manager", "from sb3_ext import HMBSAC"],
)
def test_the_hook_works_whatever_comes_first(first):
    result = python("-W", "error::UserWarning", "-c", f"{first}; {IS_REGISTERED}")
    assert result.stdout.split() == ["True", "True"]


def test_the_hook_can_be_turned_off():
    result = python("-c", IS_REGISTERED, env=os.environ | {"SB3_EXT_NO_AUTOREGISTER": "1"})
    assert result.stdout.split() == ["False", "False"]


def test_a_failed_registration_warns_once_and_leaves_the_zoo_working():
    result = python("-c", "import sys; sys.modules['sb3_ext.hmbsac'] = None; import rl_zoo3.train; print(*rl_zoo3.ALGOS)")
    assert "sac" in result.stdout.split() and "hmbsac" not in result.stdout
    assert result.stderr.count("could not register") == 1


def test_neither_the_hook_nor_the_help_imports_torch():
    script = "import sys; assert '_sb3_ext_hook' in sys.modules and 'sb3_ext' not in sys.modules\nfrom sb3_ext.cli import main"
    result = python("-c", f"{script}\ntry: main(['train', '--help'])\nfinally: print('torch' in sys.modules)")
    assert "resume" in result.stdout and result.stdout.endswith("False\n")


def test_the_zoos_commands_work_from_a_built_wheel(tmp_path):
    python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    python("-m", "venv", "--without-pip", "env")
    [site] = Path("env").glob("lib/*/site-packages")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert (site / "sb3_ext/py.typed").is_file()
    # Lends the new environment the dependencies. Python doesn't read the .pth files of a folder added this way.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    def run(command):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        arguments = [f"env/bin/{Path(sys.executable).name}", "-m", *command.split()]
        return subprocess.run(arguments, capture_output=True, text=True, check=True, env=environment).stdout

    assert "site-packages/sb3_ext/hyperparams" in run("rl_zoo3.train --algo hmbsac --env Pendulum-v1 -tb runs -P -n 20")
    assert "Mean reward" in run("rl_zoo3.enjoy --algo hmbsac --env Pendulum-v1 -f logs --no-render")
