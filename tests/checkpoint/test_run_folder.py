"""What a run leaves on disk, and what happens when that is moved, damaged or in use."""

import errno
import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import SAC
from stable_baselines3.common.monitor import load_results

from sb3_ext.checkpoint import CheckpointError, ResumableCallback, resume
from sb3_ext.checkpoint.store import CheckpointStore
from sb3_ext.cli import main
from tests.checkpoint.test_exact_resume import final, flags, signal_at
from tests.support import ROOT, differences, logged, python, sb3_ext

RUN = Path("logs/dqn/CartPole-v1_1")


def steps_kept(folder):
    return [int(path.stem.removeprefix("step_")) for path in CheckpointStore(folder).paths()]


def small_sac(**kwargs):
    return SAC("MlpPolicy", "Pendulum-v1", learning_starts=10_000, policy_kwargs=dict(net_arch=[4]), seed=0, **kwargs)


def test_after_a_sigkill_and_a_move_the_records_have_no_gap_or_repeat():
    more = ["--save-freq", 40, "--eval-freq", 10, "--eval-episodes", 1, "-tb", "tb", "--log-interval", 1]
    arguments = flags("dqn", *more, callback=[signal_at(78, name="SIGKILL")])
    assert python("-m", "sb3_ext.cli", *arguments, check=False).returncode == -9
    shutil.move("logs", "moved")
    sb3_ext("resume", "moved/dqn/CartPole-v1_1")
    assert not Path("logs").exists()
    sb3_ext(*arguments)

    resumed = Path("moved/dqn/CartPole-v1_1")
    assert load_results(resumed)[["r", "l"]].equals(load_results(RUN)[["r", "l"]])
    np.testing.assert_equal(*(dict(np.load(run / "evaluations.npz")) for run in (resumed, RUN)))
    assert differences(*(type(final("dqn", 1)).load(run / "best_model") for run in (resumed, RUN))) == []
    assert steps_kept(resumed) == steps_kept(RUN) == [42, 81, 111]
    assert sorted(path.name for path in resumed.iterdir()) == sorted(path.name for path in RUN.iterdir())
    first, second = (logged(folder) for folder in sorted(Path("tb/CartPole-v1").iterdir()))
    assert {**first, "time/fps": None} == {**second, "time/fps": None}


def test_a_finished_run_says_so_and_n_extends_it_on_its_old_schedule(capsys):
    sb3_ext(*flags("dqn"))
    sb3_ext("resume", RUN)
    assert "is finished, at step 111. A larger -n extends it" in capsys.readouterr().out
    with pytest.raises(CheckpointError, match="counted from its start"):
        sb3_ext("resume", RUN, "-n", 50)
    with pytest.warns(UserWarning, match="ends at 0 at step 110"):
        sb3_ext("resume", RUN, "-n", 150)
    model = final("dqn", 1)
    assert (model.num_timesteps, model.exploration_rate) == (150, model.exploration_final_eps)


def test_a_kill_between_the_last_checkpoint_and_the_model_is_made_good():
    sb3_ext(*flags("dqn"))
    finished = final("dqn", 1)
    (RUN / "summary.json").unlink()
    (RUN / "CartPole-v1.zip").unlink()
    sb3_ext("resume", RUN)
    assert differences(finished, final("dqn", 1)) == []


def flip(content, position):
    return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]


DAMAGES = {
    "cut": lambda content: content[: len(content) // 2],
    "empty": lambda content: b"",
    "in the buffer": lambda content: flip(content, content.index(b"PK\x01\x02", content.rindex(b"PK\x03\x04")) - 1),
    "reads as encrypted": lambda content: flip(content, content.rindex(b"PK\x01\x02") + 8),
    "reads as compressed": lambda content: flip(content, content.rindex(b"PK\x01\x02") + 10),
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(damage):
    model = small_sac().learn(50, ResumableCallback(20, "run"))
    newest = CheckpointStore("run").paths()[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match="step_50.ckpt is damaged"):
        resumed = resume("run", "Pendulum-v1")
    np.testing.assert_array_equal(resumed.replay_buffer.actions[:60], model.replay_buffer.actions[:60])


def test_a_newer_format_is_refused_and_left_alone():
    small_sac().learn(5, ResumableCallback(0, "run"))
    with zipfile.ZipFile("run/checkpoints/step_9.ckpt", "w") as archive:
        archive.writestr("manifest.json", json.dumps({"format": 99}))
    with pytest.raises(CheckpointError, match="format 99: upgrade"):
        resume("run", "Pendulum-v1")
    assert steps_kept("run") == [0, 5, 9]


def test_a_full_disk_leaves_the_earlier_checkpoints_and_training_goes_on(monkeypatch):
    model, fsync = small_sac(), os.fsync

    def fills_up(descriptor):
        if model.num_timesteps > 20:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space left"):
        patch.setattr(os, "fsync", fills_up)
        assert model.learn(60, ResumableCallback(10, "run", keep=2)).num_timesteps == 60
    assert sorted(path.name for path in Path("run/checkpoints").glob("*step*")) == ["step_10.ckpt", "step_20.ckpt"]
    assert resume("run", "Pendulum-v1").num_timesteps == 60


def test_size_follows_the_data_and_not_the_capacity():
    small_sac(buffer_size=1_000_000).learn(1000, ResumableCallback(0, "run"))
    empty, filled = (path.stat().st_size for path in CheckpointStore("run").paths())
    assert empty < 200_000 and 30_000 < filled - empty < 100_000


def test_a_second_process_on_a_live_run_is_refused():
    sb3_ext(*flags("dqn"))
    monitor, store = (RUN / "0.monitor.csv").read_bytes(), CheckpointStore(RUN)
    store.lock()
    result = python("-m", "sb3_ext.cli", "resume", RUN, "-n", 200, check=False)
    store.unlock()
    assert result.returncode == 1 and "being trained by another process" in result.stderr and "Traceback" not in result.stderr
    assert (RUN / "0.monitor.csv").read_bytes() == monitor


def test_a_folder_without_checkpoints_gets_a_short_message():
    with pytest.raises(SystemExit, match="holds no checkpoint"):
        main(["resume", "nowhere"])
    assert not Path("nowhere").exists()


@pytest.mark.parametrize("kills", [6, pytest.param(50, marks=pytest.mark.slow)])
def test_sigkill_never_loses_a_completed_checkpoint(kills):
    assert f"{kills} kills" in python(ROOT / "scripts/kill_test.py", "--kills", kills).stdout
