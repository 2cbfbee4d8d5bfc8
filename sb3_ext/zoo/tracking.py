"""Keeps a run that was started with ``--track`` in the same run of Weights & Biases."""

import importlib
import sys
from pathlib import Path
from typing import Any


def tracked_run_id(flags: Any) -> str | None:
    """The Zoo has opened the run before it builds its manager."""
    return getattr(getattr(sys.modules.get("wandb"), "run", None), "id", None) if getattr(flags, "track", False) else None


def resume_tracking(flags: Any, run_id: str | None) -> None:
    """Call it before TensorBoard's writer is made, since that is what gets uploaded."""
    if not getattr(flags, "track", False):
        return
    try:
        wandb = importlib.import_module("wandb")
    except ImportError as error:
        raise ImportError("This run was started with --track, which needs wandb: pip install wandb") from error
    wandb.init(
        id=run_id,
        resume="allow",
        name=Path(flags.tensorboard_log).name,
        project=flags.wandb_project_name,
        entity=flags.wandb_entity,
        group=flags.wandb_group,
        sync_tensorboard=True,
        monitor_gym=True,
    )
