"""Let a stopped or killed run go on from its latest checkpoint."""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="the run's folder, such as logs/sac/Pendulum-v1_1")
    parser.add_argument("-n", "--n-timesteps", type=int, help="extend the run to this total, counted from its start")
    parser.add_argument("--device", help="PyTorch device (default: as the run was started)")
    parser.add_argument("--n-workers", type=int, help="it can only be the number that the run had, which is the default")


def run(args: argparse.Namespace) -> None:
    from sb3_ext.zoo.parallel import team
    from sb3_ext.zoo.resuming import resume_run
    from sb3_ext.zoo.worker import follow

    # These are torchrun's workers, if any. Only the checkpoint tells how many others to start.
    with team(None) as workers:
        if workers is None or workers.is_leader:
            resume_run(args.run, args.n_timesteps, args.device, args.n_workers, workers)
        else:
            follow(workers)
