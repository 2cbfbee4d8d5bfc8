"""Whatever the compiler does, ``torch_compile="auto"`` goes on. Nothing here reaches a C++ compiler."""

import pytest
import torch as th
import torch._dynamo

from sb3_ext.offpolicy import compiler
from sb3_ext.offpolicy.compiler import UpdateRunner

CPU = th.device("cpu")


def compile_to(monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(th, "compile", lambda *_, **__: fail)


@pytest.mark.parametrize(
    ("error", "cause"), [(AssertionError(), "AssertionError"), (OSError("\nNo space left\nmore"), "No space left")]
)
def test_any_failure_gives_one_eager_call_or_the_cause(error, cause, monkeypatch):
    compile_to(monkeypatch, error)
    runner, total = UpdateRunner(True, False, CPU), th.zeros(())
    with pytest.warns(UserWarning, match=f"runs eagerly: {cause}$"):
        runner(lambda value: value.add_(1), total)
    assert total == 1 and not runner.compiled
    with pytest.raises(RuntimeError, match=f"compiling failed: {cause}"):
        UpdateRunner(True, True, CPU)(lambda: None)


@pytest.mark.filterwarnings("error")
def test_an_error_of_the_function_is_not_blamed_on_the_compiler(monkeypatch):
    compile_to(monkeypatch, RuntimeError("while tracing"))
    runner = UpdateRunner(True, False, CPU)
    with pytest.raises(ZeroDivisionError):
        runner(lambda: 1 / 0)
    assert runner.compiled


def test_more_shapes_than_the_limit_on_recompiling(monkeypatch):
    real = th.compile
    monkeypatch.setattr(th, "compile", lambda function, options, **flags: real(function, backend="eager", **flags))
    monkeypatch.setattr(compiler, "RECOMPILE_LIMIT", 1)
    runner, negate = UpdateRunner(True, False, CPU), lambda values: -values
    assert runner(negate, th.ones(2)).sum() == -2 and runner.compiled
    with pytest.warns(UserWarning, match="runs eagerly"):
        assert runner(negate, th.ones(3)).sum() == -3


def test_a_compiler_that_is_switched_off():
    with torch._dynamo.config.patch(disable=True), pytest.warns(UserWarning, match="runs eagerly"):
        assert UpdateRunner(True, False, CPU)(lambda values: -values, th.ones(())) == -1
