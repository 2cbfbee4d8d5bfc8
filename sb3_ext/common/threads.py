"""Trains small networks on one thread, unless the user chose a number.

PyTorch's threads wait for each other at the end of every operation. On small networks they gain little, and if another
program takes one of their cores, training is many times slower.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch as th
from torch import nn

# Above this many parameters, as in SB3's networks for images, an operation is long enough to share.
SMALL_POLICY = 1_000_000

_chosen = ContextVar("threads_chosen", default=False)


def _is_users_choice() -> bool:
    if _chosen.get() or "OMP_NUM_THREADS" in os.environ or "MKL_NUM_THREADS" in os.environ:
        return True
    # PyTorch does not say whether its count was set. By default it is the number of cores, or of those that it may use.
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return th.get_num_threads() not in (th.get_num_interop_threads(), usable)


@contextmanager
def training_threads(policy: nn.Module, chosen: bool = False, n_processes: int = 1) -> Iterator[None]:
    """The number of threads for training ``policy``. It is put back afterwards.

    :param chosen: The present number is known to be the user's, so blocks inside this one keep it too.
    :param n_processes: How many like this one share the machine's cores.
    """
    before = threads = th.get_num_threads()
    token = _chosen.set(chosen or _chosen.get())
    if before > 1 and not _is_users_choice():
        is_small = sum(weight.numel() for weight in policy.parameters()) <= SMALL_POLICY
        threads = 1 if is_small else max(before // n_processes, 1)
    try:
        if threads != before:
            th.set_num_threads(threads)
        yield
    finally:
        _chosen.reset(token)
        if threads != before:
            th.set_num_threads(before)
