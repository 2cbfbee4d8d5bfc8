"""The processes that train together, and what they can ask of one another."""

import ipaddress
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import cloudpickle
import numpy as np
import torch as th
import torch.distributed as dist
from torch import Tensor

from sb3_ext.parallel import pipes
from sb3_ext.parallel.heartbeat import Heartbeat

# A worker may rightly wait long, as for an evaluation. It is the heartbeat that notices a dead one.
MAX_WAIT = timedelta(days=1)
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


class WorkerLostError(RuntimeError):
    """Another worker has died, or can no longer be reached."""


@dataclass(frozen=True)
class Workers:
    """This process's place among the workers. Every worker must make the same calls, in the same order.

    :param rank: From 0. Worker 0 is the leader, which alone logs, evaluates and writes files.
    :param size: The number of workers.
    :param local_size: How many of them share this machine.
    """

    rank: int
    size: int
    local_size: int
    _pipes: list[Any] = field(default_factory=list, init=False, repr=False)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def _call(self, function: Callable[..., Any], *arguments: Any) -> None:
        try:
            function(*arguments)
        except (RuntimeError, EOFError, ConnectionError) as error:
            raise WorkerLostError("Another worker has died, or can no longer be reached.") from error

    def _add_up(self, values: Tensor) -> None:
        if self._pipes:
            self._call(pipes.all_sum, values.numpy(), self._pipes, self.is_leader)
        else:
            self._call(dist.all_reduce, values)

    def sum(self, values: Any) -> np.ndarray:
        """Over the workers, of a list or array of numbers."""
        totals = np.array(values, np.float64)
        self._add_up(th.from_numpy(totals))
        return totals

    def average(self, tensors: list[Tensor]) -> None:
        """Replace each tensor by its mean over the workers, in one exchange. All get the very same bits."""
        flat = th.cat([tensor.reshape(-1) for tensor in tensors]).cpu()
        self._add_up(flat)
        means = flat.div_(self.size).to(tensors[0].device).split([tensor.numel() for tensor in tensors])
        th._foreach_copy_(tensors, [mean.view(tensor.shape) for tensor, mean in zip(tensors, means, strict=True)])

    def gather(self, value: Any) -> list[Any]:
        """Every worker's ``value``, by rank. They travel as pickles."""
        pickles: list[Any] = [None] * self.size
        if self._pipes:
            self._call(pipes.all_gather, pickles, cloudpickle.dumps(value), self._pipes, self.is_leader)
        else:
            self._call(dist.all_gather_object, pickles, cloudpickle.dumps(value))
        return [cloudpickle.loads(data) for data in pickles]

    def leaders(self, value: Any) -> Any:
        """The leader's ``value``."""
        pickles = [cloudpickle.dumps(value if self.is_leader else None)]
        self._call(dist.broadcast_object_list, pickles, 0)
        return value if self.is_leader else cloudpickle.loads(pickles[0])

    def send(self, rank: int, chunks: Iterator[bytes]) -> None:
        """Stream bytes to one worker, which must ``receive`` them all."""
        for chunk in chunks:
            self._call(dist.send, th.tensor([len(chunk)]), rank)
            self._call(dist.send, th.frombuffer(bytearray(chunk), dtype=th.uint8), rank)
        self._call(dist.send, th.tensor([0]), rank)

    def receive(self, rank: int) -> Iterator[bytes]:
        length = th.tensor([0])
        while True:
            self._call(dist.recv, length, rank)
            if length == 0:
                return
            self._call(dist.recv, chunk := th.empty(int(length), dtype=th.uint8), rank)
            yield chunk.numpy().tobytes()


@contextmanager
def joined(store: dist.Store, workers: Workers, on_loopback: bool) -> Iterator[Workers]:
    """Connect to the other workers, which meet in ``store``, for the length of the block."""
    chooses_interface = on_loopback and INTERFACE_VARIABLE not in os.environ
    if chooses_interface:
        # Gloo would listen on the address of the machine's name. The first interface is the loopback.
        os.environ[INTERFACE_VARIABLE] = socket.if_indextoname(1)
    try:
        heartbeat = Heartbeat(store, workers.rank, workers.size)
        dist.init_process_group("gloo", store=store, rank=workers.rank, world_size=workers.size, timeout=MAX_WAIT)
    finally:
        if chooses_interface:
            del os.environ[INTERFACE_VARIABLE]
    try:
        with heartbeat, ExitStack() as stack:
            if workers.local_size == workers.size > 1:
                workers._pipes.extend(stack.enter_context(pipes.connected(workers.rank, workers.size, workers.leaders)))
            yield workers
    finally:
        dist.destroy_process_group()


@contextmanager
def torchrun_workers() -> Iterator[Workers]:
    """Connect the processes that ``torchrun`` has started, for the length of the block."""
    if not dist.is_torchelastic_launched():
        raise RuntimeError("This process was not started by torchrun. Run: torchrun --nproc-per-node 2 SCRIPT.py")
    if th.cuda.is_available():
        th.cuda.set_device(int(os.environ["LOCAL_RANK"]) % th.cuda.device_count())
    store, rank, size = next(dist.rendezvous("env://"))
    # The store outlives workers that torchrun restarts.
    store = dist.PrefixStore(f"sb3-ext/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    workers = Workers(rank, size, int(os.environ.get("LOCAL_WORLD_SIZE", size)))
    is_local = workers.local_size == size or ipaddress.ip_address(socket.gethostbyname(os.environ["MASTER_ADDR"])).is_loopback
    with joined(store, workers, on_loopback=is_local):
        yield workers
