"""Train the small monocular depth network on the underwater simulator."""

import argparse
from pathlib import Path

VISIBILITIES = (3, 10.8, 39)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, help="the .npz file to write")
    parser.add_argument("--steps", type=int, default=4000, help="gradient steps (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)


def run(args: argparse.Namespace) -> None:
    if args.out.suffix != ".npz" or args.out.is_dir():
        raise ValueError(f"--out must be a file that ends in .npz, got {args.out}")
    args.out.parent.mkdir(parents=True, exist_ok=True)

    from sb3_ext.common.tables import print_table
    from sb3_ext.robotics.depth.training import held_out_errors, train_depth_network

    network = train_depth_network(args.steps, args.seed, progress_bar=True)
    network.save(args.out)
    errors = held_out_errors(network, VISIBILITIES, args.seed + 1)
    rows = [(f"{visibility} m", *(f"{error:.3f}" for error in pair)) for visibility, pair in errors.items()]
    print_table(("Visibility", "Mean error", "Error of the median frame"), rows)
    print(args.out)
