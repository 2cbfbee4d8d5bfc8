"""Data-parallel training of SB3's own algorithms, on ``torch.distributed``."""

from sb3_ext.parallel.algorithms import data_parallel
from sb3_ext.parallel.joining import torchrun_workers
from sb3_ext.parallel.workers import WorkerLostError, Workers

__all__ = ["WorkerLostError", "Workers", "data_parallel", "torchrun_workers"]
