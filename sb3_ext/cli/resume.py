"""Let a stopped or killed run go on from its latest checkpoint."""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="the run's folder, such as logs/sac/Pendulum-v1_1")
    parser.add_argument("-n", "--n-timesteps", type=int, help="extend the run to this total, counted from its start")
    parser.add_argument("--device", help="PyTorch device (default: as the run was started)")


def run(args: argparse.Namespace) -> None:
    from sb3_ext.zoo.resuming import resume_run

    resume_run(args.run, args.n_timesteps, args.device)
