"""Two forked workers, with the variables and the store that torchrun gives them. All stays on the loopback address."""

import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import threading
import time
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch as th
import torch.distributed as dist

from sb3_ext.parallel import Workers, keys, messages, torchrun_workers
from sb3_ext.zoo.parallel import give_order, take_order

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="It forks."), pytest.mark.filterwarnings("ignore:.*fork")]
ON_ONE_MACHINE_OR_TWO = pytest.mark.parametrize("local_size", [2, 1])


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv(keys.KEY_VARIABLE, raising=False)


def on_both(script, local_size, host="127.0.0.1"):
    """What ``script(rank)`` returns or raises in each."""
    try:
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError:
        pytest.skip(f"This machine has no {host}.")
    context, port = multiprocessing.get_context("fork"), listener.getsockname()[1]
    results = context.Queue()

    def serve():
        _store = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.fileno(), use_libuv=False
        )
        threading.Event().wait()

    def work(rank):
        variables = dict(RANK=rank, LOCAL_RANK=0, WORLD_SIZE=2, LOCAL_WORLD_SIZE=local_size, MASTER_ADDR=host)
        variables |= dict(MASTER_PORT=port, TORCHELASTIC_RUN_ID="test", TORCHELASTIC_USE_AGENT_STORE=True)
        os.environ.update({name: str(value) for name, value in variables.items()})
        try:
            results.put((rank, script(rank)))
        except Exception as error:
            results.put((rank, repr(error)))

    processes = [context.Process(target=serve), *(context.Process(target=work, args=[rank]) for rank in range(2))]
    try:
        with listener:
            for process in processes:
                process.start()
        return [result for _, result in sorted(results.get(timeout=60) for _ in range(2))]
    finally:
        for process in processes:
            process.kill()
            process.join()


@pytest.mark.parametrize(("local_size", "host"), [(2, "127.0.0.1"), (1, "127.0.0.1"), (1, "::1")])
def test_several_blocks_under_a_long_temporary_folder(local_size, host, monkeypatch):
    (folder := Path("t" * 110).absolute()).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))

    def script(rank):
        seen = []
        for block in range(4):
            # The one that is early would find the other's address from the block before.
            time.sleep(0.05 * (rank == block % 2))
            with torchrun_workers() as workers:
                seen.append((workers.sum([block])[0], workers.gather("ab" * rank), workers.leaders(rank)))
        return seen

    assert on_both(script, local_size, host) == [[(2 * block, ["", "ab"], 0) for block in range(4)]] * 2
    assert not Path(keys.KEY_FILE).expanduser().exists(), "plain data needs no key"


class LeavesAMark:
    def __reduce__(self):
        return os.mkdir, ("mark",)


@ON_ONE_MACHINE_OR_TWO
@pytest.mark.parametrize(("exchange", "sender"), [("gather", 1), ("leaders", 0)])
def test_a_pickle_in_place_of_plain_data_is_not_run(local_size, exchange, sender):
    def script(rank):
        with torchrun_workers() as workers:
            messages.encode = pickle.dumps
            getattr(workers, exchange)(LeavesAMark() if rank == sender else None)

    assert "may hold only plain data" in on_both(script, local_size)[1 - sender]
    assert not Path("mark").exists()


@pytest.mark.parametrize("has_same_key", [True, False])
def test_an_order_is_opened_only_under_the_same_key(has_same_key):
    def script(rank):
        if rank == 0 and not has_same_key:
            os.environ[keys.KEY_VARIABLE] = "the key of someone else"
        with torchrun_workers() as workers:
            return give_order(workers, {"start": LeavesAMark()}) if rank == 0 else take_order(workers)

    result = on_both(script, 1)[1]
    assert Path("mark").exists() == has_same_key
    assert has_same_key or "Worker 0 has another key than worker 1. Copy ~/.sb3_ext/worker_key" in result


def test_a_recorded_stream_cannot_be_played_again_or_reordered(monkeypatch):
    def received(stream, challenge):
        monkeypatch.setattr("secrets.token_bytes", lambda _: challenge)
        monkeypatch.setattr(Workers, "_receive", lambda *_, chunks=iter(stream): next(chunks))  # noqa: B008
        return list(Workers(1, 2, 1, lambda: b"key").receive(0))

    sent = []
    monkeypatch.setattr(Workers, "_send", lambda _, rank, data: rank == 1 and sent.append(data))
    monkeypatch.setattr(Workers, "_receive", lambda *_: b"first")
    Workers(0, 2, 1, lambda: b"key").send(1, [b"a", b"", b"b"])
    assert received(sent, b"first") == [b"a", b"b"]
    for stream, challenge in ((sent, b"second"), (sent[1:], b"first"), (sent[::2], b"first")):
        with pytest.raises(RuntimeError, match="another key"):
            received(stream, challenge)


def test_the_key_is_private_and_lasts_and_a_short_one_is_refused(monkeypatch):
    key = keys.users_key()
    assert keys.users_key() == key and Path(keys.KEY_FILE).expanduser().stat().st_mode & 0o077 == 0
    monkeypatch.setenv(keys.KEY_VARIABLE, key.decode() + "\n")
    assert keys.users_key() == key
    monkeypatch.setenv(keys.KEY_VARIABLE, "")
    with pytest.raises(ValueError, match="at least 16 characters"):
        keys.users_key()


def test_plain_data_arrives_as_it_was():
    value = OrderedDict({0: (th.tensor(2.0), th.eye(2).T), "a": [np.float32(1), np.bool_(True), np.arange(3), None, b""]})
    assert repr(messages.decode(messages.encode(value))) == repr(value)
    for other in (Path(), np.array([None]), len):
        with pytest.raises(TypeError, match="only numbers, text"):
            messages.encode([other])


def test_sums_have_any_shape():
    def script(rank):
        with torchrun_workers() as workers:
            return [workers.sum(values).tolist() for values in (rank + 1, np.arange(6).reshape(2, 3).T, [])]

    assert on_both(script, 2) == [[3, [[0, 6], [2, 8], [4, 10]], []]] * 2


def test_a_machine_that_falls_silent_ends_the_others(monkeypatch):
    monkeypatch.setenv("SB3_EXT_WAIT_MINUTES", "0.05")

    def script(rank):
        with torchrun_workers() as workers:
            if rank == 0:
                try:
                    workers.sum([1])
                finally:
                    Path("ended").touch()
            while not Path("ended").exists():
                time.sleep(0.05)

    assert "WorkerLostError" in on_both(script, 1)[0]
