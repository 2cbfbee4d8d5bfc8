"""The processes that train together, and what they can ask of one another."""

import functools
import hashlib
import hmac
import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch as th
import torch.distributed as dist
from torch import Tensor

from sb3_ext.parallel import keys, messages, pipes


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
    _key: Callable[[], bytes] = field(default_factory=lambda: functools.cache(keys.users_key), repr=False)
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
        """Over the workers, of a list or array of numbers, of any shape."""
        totals = np.array(values, np.float64, order="C")
        self._add_up(th.from_numpy(totals.reshape(-1)))
        return totals

    def average(self, tensors: list[Tensor]) -> None:
        """Replace each tensor by its mean over the workers, in one exchange. All get the very same bits."""
        flat = th.cat([tensor.reshape(-1) for tensor in tensors]).cpu()
        self._add_up(flat)
        means = flat.div_(self.size).to(tensors[0].device).split([tensor.numel() for tensor in tensors])
        th._foreach_copy_(tensors, [mean.view(tensor.shape) for tensor, mean in zip(tensors, means, strict=True)])

    def gather(self, value: Any) -> list[Any]:
        """Every worker's ``value``, by rank: numbers, text, arrays or tensors, or lists, tuples or dicts of them."""
        own = messages.encode(value)
        ends = self.sum(np.eye(1, self.size, self.rank)[0] * len(own)).astype(int).cumsum()
        # Each fills its own stretch, so that the sum holds them all.
        self._add_up(joined := _tensor(own.rjust(ends[self.rank], b"\0").ljust(ends[-1], b"\0")))
        return [messages.decode(part.tobytes()) for part in np.split(joined.numpy(), ends[:-1])]

    def leaders(self, value: Any) -> Any:
        """The leader's ``value``, which may hold the same as for ``gather``."""
        found = self.gather(value if self.is_leader else None)[0]
        return value if self.is_leader else found

    def _send(self, rank: int, data: bytes) -> None:
        self._call(dist.send, th.tensor([len(data)]), rank)
        self._call(dist.send, _tensor(data), rank)

    def _receive(self, rank: int) -> bytes:
        self._call(dist.recv, length := th.tensor([0]), rank)
        self._call(dist.recv, data := th.empty(int(length), dtype=th.uint8), rank)
        return data.numpy().tobytes()

    def send(self, rank: int, chunks: Iterable[bytes]) -> None:
        """Stream bytes to one worker, which must ``receive`` them all. Each chunk is signed with the workers' key."""
        key, signature = self._key(), _first_signature(self.rank, rank, self._receive(rank))
        # An empty chunk ends the stream.
        for chunk in itertools.chain(filter(None, chunks), [b""]):
            signature = hmac.digest(key, signature + chunk, "sha256")
            self._send(rank, signature + chunk)

    def receive(self, rank: int) -> Iterator[bytes]:
        """The chunks that one worker sends. None is handed out unless that worker has the same key."""
        key, challenge = self._key(), secrets.token_bytes(32)
        self._send(rank, challenge)
        signature = _first_signature(rank, self.rank, challenge)
        while True:
            data = self._receive(rank)
            claimed, chunk = data[: len(signature)], data[len(signature) :]
            signature = hmac.digest(key, signature + chunk, "sha256")
            if not hmac.compare_digest(claimed, signature):
                raise RuntimeError(f"Worker {rank} has another key than worker {self.rank}. {keys.ADVICE}")
            if not chunk:
                return
            yield chunk


def _tensor(data: bytes) -> Tensor:
    return th.frombuffer(bytearray(data), dtype=th.uint8)


def _first_signature(sender: int, receiver: int, challenge: bytes) -> bytes:
    """Each signature covers the one before, so that no chunk can be left out, moved, or taken from another stream."""
    return hashlib.sha256(f"{sender} {receiver} ".encode() + challenge).digest()
