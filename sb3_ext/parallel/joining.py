"""Connects processes that are running already."""

import functools
import ipaddress
import itertools
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import torch as th
import torch.distributed as dist

from sb3_ext.common.yaml_files import number
from sb3_ext.parallel import pipes
from sb3_ext.parallel.workers import Workers

# How long a worker waits for the others. It may rightly be long, as for an evaluation. But a machine that loses its power
# or its network closes no connection, so that only this limit ends the workers on the others.
WAIT_VARIABLE, MINUTES_ON_ONE_MACHINE, MINUTES_ON_SEVERAL = "SB3_EXT_WAIT_MINUTES", 24 * 60, 30
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


def require_distributed() -> None:
    if not (dist.is_available() and dist.is_gloo_available()):
        raise RuntimeError("Several workers need torch.distributed with gloo, which this build of PyTorch leaves out.")


def is_under_torchrun() -> bool:
    # As ``dist.is_torchelastic_launched``, which not every build of PyTorch has.
    return "TORCHELASTIC_RUN_ID" in os.environ


@contextmanager
def joined(store: "dist.Store", workers: Workers, on_loopback: bool) -> Iterator[Workers]:
    """Connect to the other workers, which meet in ``store``, for the length of the block."""
    is_one_machine = workers.local_size == workers.size
    minutes = os.environ.get(WAIT_VARIABLE, MINUTES_ON_ONE_MACHINE if is_one_machine else MINUTES_ON_SEVERAL)
    wait = timedelta(minutes=number(minutes, WAIT_VARIABLE))
    chooses_interface = on_loopback and INTERFACE_VARIABLE not in os.environ
    if chooses_interface:
        # Gloo would listen on the address of the machine's name. The first interface is the loopback.
        os.environ[INTERFACE_VARIABLE] = socket.if_indextoname(1)
    try:
        dist.init_process_group("gloo", store=store, rank=workers.rank, world_size=workers.size, timeout=wait)
    finally:
        if chooses_interface:
            del os.environ[INTERFACE_VARIABLE]
    try:
        with ExitStack() as stack:
            if is_one_machine and workers.size > 1:
                workers._pipes.extend(stack.enter_context(pipes.connected(workers.rank, workers.size, workers.leaders)))
            yield workers
    finally:
        dist.destroy_process_group()


def _is_loopback(host: str) -> bool:
    addresses = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in addresses)


@functools.cache
def _meeting_place(host: str, port: str) -> tuple["dist.Store", Iterator[int]]:
    """The store, and a count of the blocks that have used it. It is kept, since it may be this process that serves it."""
    return next(dist.rendezvous("env://"))[0], itertools.count()


@contextmanager
def torchrun_workers() -> Iterator[Workers]:
    """Connect the processes that ``torchrun`` has started, for the length of the block. A script may have several in turn."""
    require_distributed()
    if not is_under_torchrun():
        raise RuntimeError("This process was not started by torchrun. Run: torchrun --nproc-per-node 2 SCRIPT.py")
    if th.cuda.is_available():
        th.cuda.set_device(int(os.environ["LOCAL_RANK"]) % th.cuda.device_count())
    host, size = os.environ["MASTER_ADDR"], int(os.environ["WORLD_SIZE"])
    store, blocks = _meeting_place(host, os.environ["MASTER_PORT"])
    # The store still holds the addresses of earlier blocks, and of workers that torchrun has restarted.
    store = dist.PrefixStore(f"sb3-ext/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(blocks)}", store)
    workers = Workers(int(os.environ["RANK"]), size, int(os.environ.get("LOCAL_WORLD_SIZE", size)))
    with joined(store, workers, on_loopback=workers.local_size == size or _is_loopback(host)):
        yield workers
