"""Train any algorithm, ours or stock, with the Zoo's flags and folders, so that the run can be resumed."""

import argparse
import sys


def configure(parser: argparse.ArgumentParser) -> None:
    """The Zoo parses every flag itself, ``--help`` included."""


def run(args: argparse.Namespace) -> None:
    from rl_zoo3.train import train

    from sb3_ext.zoo.patches import managing_stock_algorithms

    argv, sys.argv = sys.argv, ["sb3-ext train", *args.zoo_flags]
    try:
        with managing_stock_algorithms():
            train()
    finally:
        sys.argv = argv
