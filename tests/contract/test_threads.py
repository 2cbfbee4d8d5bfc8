import pytest
import torch as th

from sb3_ext.common import threads
from tests.algorithms import tiny, tiny_flags
from tests.support import zoo


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    """A process whose user has chosen nothing."""
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(th, "get_num_interop_threads", lambda: 4)
    monkeypatch.setattr(threads.os, "sched_getaffinity", lambda pid: range(4), raising=False)
    th.set_num_threads(4)
    yield
    th.set_num_threads(1)


def counts_in_learn(model):
    seen = set()
    model.learn(10, lambda *_: seen.add(th.get_num_threads()) or True)
    return seen


def test_training_takes_one_thread_and_gives_the_rest_back_even_after_an_error(name):
    model = tiny(name)
    assert (counts_in_learn(model), th.get_num_threads()) == ({1}, 4)
    with pytest.raises(ZeroDivisionError):
        model.learn(10, lambda *_: 1 / 0)
    assert th.get_num_threads() == 4


def test_a_users_choice_and_a_large_policy_keep_their_threads(monkeypatch):
    assert counts_in_learn(tiny("mbsac", policy_kwargs=dict(net_arch=[600, 600]))) == {4}
    with monkeypatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "4")
        assert counts_in_learn(tiny("mbsac")) == {4}
    th.set_num_threads(3)
    assert counts_in_learn(tiny("mbsac")) == {3}


@pytest.mark.parametrize(("flags", "expected"), [([], 1), (["--num-threads", 4], 4)])
def test_the_zoos_flag_counts_even_where_it_equals_the_default(flags, expected, monkeypatch):
    seen = set()
    monkeypatch.setattr("sb3_ext.common.guards.StepGuard._on_step", lambda _: seen.add(th.get_num_threads()) or True)
    zoo(monkeypatch, "train", *tiny_flags("mbsac"), "-n", 5, "--eval-freq", -1, *flags)
    assert seen == {expected}
