"""Turn logs in CSV or Parquet files into a file of demonstrations."""

import argparse
import warnings
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "table", type=Path, nargs="+", help="files with a row for each step and named columns, or folders of them"
    )
    parser.add_argument("--out", type=Path, required=True, help="the .npz file to write")
    parser.add_argument("--observations", nargs="+", required=True, metavar="COLUMN", help="in the observation's order")
    parser.add_argument("--actions", nargs="+", metavar="COLUMN")
    parser.add_argument("--reward", metavar="COLUMN", help="what followed the row's action")
    parser.add_argument("--episode", metavar="COLUMN", help="a label that changes where a new episode starts")
    parser.add_argument("--terminated", metavar="COLUMN", help="true on a step that ended the task")
    parser.add_argument("--truncated", metavar="COLUMN", help="true on a step after which the log breaks off")
    parser.add_argument("--next-observations", nargs="+", metavar="COLUMN", help="for a table of transitions")
    clock = parser.add_mutually_exclusive_group()
    clock.add_argument(
        "--time", nargs="+", metavar="COLUMN", help="timestamps, or a date and a time (default: an obvious one)"
    )
    clock.add_argument("--no-time", dest="time", action="store_const", const=False, help="take the rows as they stand")
    parser.add_argument("--dayfirst", action=argparse.BooleanOptionalAction, help="whether 01/02/2024 is in February")
    parser.add_argument(
        "--bad-values", nargs="*", type=float, metavar="NUMBER", help="codes for no data (default: -9999 and such)"
    )
    for name in ("sep", "decimal", "thousands", "encoding", "date-format"):
        parser.add_argument(f"--{name}", help="as in pandas.read_csv")
    parser.add_argument("--skiprows", type=int, default=0, metavar="N", help="lines to leave out at the top")
    parser.add_argument("--fill-gaps", type=int, default=0, metavar="N", help="interpolate up to N missing samples in a row")
    parser.add_argument("--env", help="check the logs against this environment's spaces")
    parser.add_argument("--overwrite", action="store_true", help="replace the .npz file if it exists")


def run(args: argparse.Namespace) -> None:
    import gymnasium

    from sb3_ext.demonstrations import Demonstrations, load_demonstrations

    check_output(args.out, args.overwrite)
    columns = ("observations", "actions", "reward", "episode", "terminated", "truncated", "time", "next_observations")
    options = ("bad_values", "fill_gaps", "dayfirst", "date_format", "sep", "decimal", "thousands", "encoding", "skiprows")
    with warnings.catch_warnings():
        # The summary is printed below.
        warnings.filterwarnings("ignore", ".*: kept ")
        data = Demonstrations.from_table(args.table, **{name: getattr(args, name) for name in (*columns, *options)})
        if args.env:
            try:
                data = load_demonstrations(data, gymnasium.make(args.env), exact_actions=True)
            except gymnasium.error.Error as error:
                raise ValueError(f"--env {args.env}: {error}") from error
    data.save(args.out)
    print(f"{data.summary}\n{args.out}: {len(data.ends)} episodes, {len(data)} steps")


def check_output(out: Path, overwrite: bool) -> None:
    if out.suffix != ".npz":
        raise ValueError(f"--out must end in .npz, got {out}")
    if out.exists() and not overwrite:
        raise FileExistsError(f"{out} exists. Choose another name, or pass --overwrite.")
