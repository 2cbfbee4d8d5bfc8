"""The frequent exchanges of workers that share a machine.

Gloo hands each exchange to threads of its own. While every core is busy, that takes over a millisecond, which is as long
as a small network's whole update. A pipe that the training thread itself reads takes a twentieth of that.
"""

import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Client, Listener
from typing import Any

import numpy as np

SPIN_SECONDS = 0.01
# For a machine with more workers than cores. Windows has no such call.
_let_others_run = getattr(os, "sched_yield", lambda: None)


@contextmanager
def connected(rank: int, size: int, leaders: Callable[[Any], Any]) -> Iterator[list[Any]]:
    """The leader's pipes to the others, by rank, or another worker's one pipe to the leader.

    :param leaders: Gives every worker the leader's value.
    """
    with ExitStack() as open_pipes:
        if rank > 0:
            address, password = leaders(None)
            pipe = open_pipes.enter_context(Client(address, authkey=password))
            pipe.send_bytes(str(rank).encode())
            yield [pipe]
            return
        # Neither address is on the network. Linux's needs no file, whose path may be too long for a socket.
        address = f"\0sb3-ext-{secrets.token_hex(16)}" if sys.platform == "linux" else None
        with Listener(address, backlog=size, authkey=(password := secrets.token_bytes(32))) as listener:
            leaders((address or listener.address, password))
            pipes = [open_pipes.enter_context(listener.accept()) for _ in range(size - 1)]
        yield sorted(pipes, key=lambda pipe: int(pipe.recv_bytes()))


def _receive(pipe: Any, like: np.ndarray) -> np.ndarray:
    # A core that has gone to sleep is slow to wake, most of all in a virtual machine, and the answer is usually near.
    deadline = time.perf_counter() + SPIN_SECONDS
    while not pipe.poll() and time.perf_counter() < deadline:
        _let_others_run()
    return np.frombuffer(pipe.recv_bytes(), like.dtype)


def all_sum(values: np.ndarray, pipes: list[Any], is_leader: bool) -> None:
    """Replace a flat array by its sum over the workers. The leader adds them by rank, so that a run repeats exactly."""
    if is_leader:
        for pipe in pipes:
            values += _receive(pipe, values)
    for pipe in pipes:
        pipe.send_bytes(values.data)
    if not is_leader:
        values[:] = _receive(pipes[0], values)
