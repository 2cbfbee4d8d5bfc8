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
def training_threads(policy: nn.Module, chosen: bool = False) -> Iterator[None]:
    """The number of threads for training ``policy``. It is put back afterwards.

    :param chosen: The present number is known to be the user's, so blocks inside this one keep it too.
    """
    before, token = th.get_num_threads(), _chosen.set(chosen or _chosen.get())
    narrow = before > 1 and not _is_users_choice() and sum(weight.numel() for weight in policy.parameters()) <= SMALL_POLICY
    try:
        if narrow:
            th.set_num_threads(1)
        yield
    finally:
        _chosen.reset(token)
        if narrow:
            th.set_num_threads(before)
