"""Ends this process when another worker's machine is lost.

A worker that dies closes its connections, which the others notice at their next exchange. A machine that loses its power or
its network closes nothing. So each worker holds an idle connection to the leader, which the two kernels probe. A kernel
answers however busy its worker is, even in a call that holds Python's lock, and while a job is suspended.
"""

import os
import selectors
import socket
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from sb3_ext.parallel.workers import Workers

PROBE_SECONDS, N_PROBES = 5, 7
SILENT_SECONDS = PROBE_SECONDS * (N_PROBES + 1)


@contextmanager
def lifelines(workers: Workers, leaders_host: str, on_loopback: bool) -> Iterator[None]:
    """Watch the other machines for the length of the block. Nothing is ever sent over these connections."""
    with ExitStack() as stack:
        connect = _accept(workers, leaders_host, on_loopback) if workers.is_leader else _call(workers, leaders_host)
        with watching([stack.enter_context(line) for line in connect], workers.rank):
            yield


def _accept(workers: Workers, host: str, on_loopback: bool) -> list[socket.socket]:
    if on_loopback:
        family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        server = socket.create_server(address, family=family, backlog=workers.size)
    else:
        # The others may know this machine by another address than it does itself.
        has_both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if has_both else socket.AF_INET
        server = socket.create_server(("", 0), family=family, dualstack_ipv6=has_both, backlog=workers.size)
    with server:
        workers.leaders(server.getsockname()[1])
        return [server.accept()[0] for _ in range(int(workers.sum([0])[0]))]


def _call(workers: Workers, host: str) -> list[socket.socket]:
    address, lines = (host, workers.leaders(None)), []
    try:
        lines.append(socket.create_connection(address, SILENT_SECONDS))
    except OSError as error:
        warnings.warn(f"The loss of a machine may go unnoticed, since {address} cannot be reached: {error}", stacklevel=1)
    workers.sum([len(lines)])
    return lines


@contextmanager
def watching(lines: list[socket.socket], rank: int) -> Iterator[None]:
    """End the process if one of these connections breaks within the block, without having been closed."""
    # macOS has another name for the first.
    timing = {"TCP_KEEPIDLE": PROBE_SECONDS, "TCP_KEEPALIVE": PROBE_SECONDS, "TCP_KEEPINTVL": PROBE_SECONDS}
    stop, stopped = socket.socketpair()
    with stop, stopped, selectors.DefaultSelector() as selector:
        selector.register(stopped, selectors.EVENT_READ)
        for line in lines:
            for name, value in (timing | {"TCP_KEEPCNT": N_PROBES}).items():
                if hasattr(socket, name):
                    line.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
            line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            selector.register(line, selectors.EVENT_READ, (line, line.getpeername()[0]))
        (thread := threading.Thread(target=_watch, args=(selector, rank), daemon=True)).start()
        try:
            yield
        finally:
            stop.send(b"\0")
            thread.join()


def _watch(selector: selectors.BaseSelector, rank: int) -> None:
    while (ready := selector.select()[0][0].data) is not None:
        line, host = ready
        try:
            line.recv(1)
        except OSError as error:
            message = f"Worker {rank} stops: the machine {host} is lost ({error.strerror}). The last checkpoint is whole."
            print(message, file=sys.stderr, flush=True)
            # The main thread may be waiting inside gloo, where no exception reaches it.
            os._exit(1)
        selector.unregister(line)
