"""Continued training: ``resume`` lets the same run go on, ``warm_start`` takes a trained model to a new one."""

from sb3_ext.checkpoint.callback import ResumableCallback
from sb3_ext.checkpoint.resuming import resume
from sb3_ext.checkpoint.store import CheckpointError
from sb3_ext.checkpoint.warm_starting import warm_start

__all__ = ["CheckpointError", "ResumableCallback", "resume", "warm_start"]
