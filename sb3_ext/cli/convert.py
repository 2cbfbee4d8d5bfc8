"""Turn logs in a CSV or Parquet file into a file of demonstrations."""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", type=Path, help="a file with a row for each step, and named columns")
    parser.add_argument("--out", type=Path, required=True, help="the .npz file to write")
    parser.add_argument("--observations", nargs="+", required=True, metavar="COLUMN", help="in the observation's order")
    parser.add_argument("--actions", nargs="+", metavar="COLUMN")
    parser.add_argument("--reward", metavar="COLUMN", help="what followed the row's action")
    parser.add_argument("--episode", metavar="COLUMN", help="a label that changes where a new episode starts")
    parser.add_argument("--terminated", metavar="COLUMN", help="true on a step that ended the task")
    parser.add_argument("--truncated", metavar="COLUMN", help="true on a step after which the log breaks off")
    parser.add_argument("--env", help="check the logs against this environment's spaces")
    parser.add_argument("--overwrite", action="store_true", help="replace the .npz file if it exists")


def run(args: argparse.Namespace) -> None:
    import gymnasium

    from sb3_ext.demonstrations import Demonstrations, load_demonstrations

    check_output(args.out, args.overwrite)
    names = ("observations", "actions", "reward", "episode", "terminated", "truncated")
    data = Demonstrations.from_table(args.table, **{name: getattr(args, name) for name in names})
    if args.env:
        try:
            data = load_demonstrations(data, gymnasium.make(args.env), exact_actions=True)
        except gymnasium.error.Error as error:
            raise ValueError(f"--env {args.env}: {error}") from error
    data.save(args.out)
    print(f"{args.out}: {len(data.ends)} episodes, {len(data)} steps")


def check_output(out: Path, overwrite: bool) -> None:
    if out.suffix != ".npz":
        raise ValueError(f"--out must end in .npz, got {out}")
    if out.exists() and not overwrite:
        raise FileExistsError(f"{out} exists. Choose another name, or pass --overwrite.")
