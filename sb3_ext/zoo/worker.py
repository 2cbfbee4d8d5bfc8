"""What every worker but the leader runs."""

import os
import sys
import tempfile
import traceback
from contextlib import redirect_stdout
from pathlib import Path

from sb3_ext.parallel import WorkerLostError, Workers
from sb3_ext.parallel.launching import following
from sb3_ext.parallel.saving import take_part
from sb3_ext.zoo.parallel import manager_class, own_arguments, take_order
from sb3_ext.zoo.resuming import apply_flags, resume_part


def follow(workers: Workers) -> None:
    """Start or resume this worker's part of the run, as the leader says."""
    order = take_order(workers)
    with (
        tempfile.TemporaryDirectory(prefix="sb3-ext-worker-") as scratch,
        open(os.devnull, "w") as void,
        redirect_stdout(void),
    ):
        try:
            if "start" in order:
                arguments = own_arguments(order["start"], Path(scratch))
                apply_flags(arguments["args"])
                manager = manager_class(workers)(**arguments)
                result = manager.setup_experiment()
                assert result is not None
                manager.learn(result[0])
            elif "resume" in order:
                take_part(Path(scratch), workers)
                resume_part(Path(scratch), workers, *order["resume"])
        except WorkerLostError:
            raise
        except Exception:
            # Before the connections close, since the leader then ends this process.
            print(f"Worker {workers.rank} has failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
            sys.exit(1)


if __name__ == "__main__":
    with following() as joined_workers:
        follow(joined_workers)
