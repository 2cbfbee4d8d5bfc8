"""The ``sb3-ext`` command. Each subcommand's module imports the heavy libraries only when it runs."""

import argparse
import importlib
import os
import signal
import sys
import threading
from collections.abc import Sequence

from sb3_ext import __version__

COMMANDS = ("train", "resume", "sweep", "report", "record", "convert", "inspect", "export", "train-depth")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "sb3-ext", description="Resumable runs, sweeps, reports and demonstrations for the RL Zoo."
    )
    parser.add_argument("--version", action="version", version=f"sb3-ext {__version__}")
    parser.add_argument("--traceback", action="store_true", help="show where an error was raised")
    parser.add_argument("--stop-with-stdin", action="store_true", help=argparse.SUPPRESS)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    modules = {name: importlib.import_module(f"sb3_ext.cli.{name.replace('-', '_')}") for name in COMMANDS}
    for name, module in modules.items():
        module.configure(subparsers.add_parser(name, help=module.__doc__, description=module.__doc__))
    args, args_left = parser.parse_known_args(argv)
    if args_left and args.command != "train":
        parser.error(f"unrecognized arguments: {' '.join(args_left)}")
    args.zoo_flags = args_left
    # As under ``python -m``, the modules in the working folder can be imported.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    if args.stop_with_stdin:
        threading.Thread(target=_stop_with_stdin, daemon=True).start()
    try:
        modules[args.command].run(args)
    except KeyboardInterrupt:
        sys.exit(130)
    except (ValueError, OSError, ImportError, RuntimeError, AssertionError) as error:
        if args.traceback:
            raise
        sys.exit(f"sb3-ext {args.command}: {error}")


def _stop_with_stdin() -> None:
    """A sweep holds its runs' input open. When it or its Ray worker dies, they save and stop instead of living on."""
    os.read(0, 1)
    # A run that is stopping already would take a second signal as an order to quit without saving.
    if getattr(signal.getsignal(signal.SIGTERM), "received", None) is None:
        os.kill(os.getpid(), signal.SIGTERM)
