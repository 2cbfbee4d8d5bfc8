"""Tabulate and plot the evaluations of finished runs."""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", type=Path, nargs="+", help="folders of Zoo runs or sweeps, or results files")
    parser.add_argument("--statistic", choices=("mean", "iqm", "median"), default="mean", help="over seeds (default: mean)")
    parser.add_argument(
        "--metric", choices=("return", "length", "success"), default="return", help="of an episode (default: return)"
    )
    parser.add_argument(
        "--threshold", type=float, help="also give each seed's steps up to this return or success, or down to this length"
    )
    parser.add_argument("--after", type=int, default=0, metavar="STEP", help="count the steps to the threshold from here")
    parser.add_argument("--figure", type=Path, help="where the learning curves go (default: curves.png in the first folder)")
    parser.add_argument("--save", type=Path, help="write the per-seed results to this JSON file")
    parser.add_argument("--markdown", action="store_true", help="print the table as Markdown")


def run(args: argparse.Namespace) -> None:
    from rich.console import Console

    from sb3_ext.common.tables import print_table
    from sb3_ext.experiments import reports
    from sb3_ext.experiments.results import read_results, write_results

    results = read_results(*args.logs)
    header, *rows = reports.table(results, args.statistic, args.metric, args.threshold, args.after)
    if args.markdown:
        print(reports.markdown([header, *rows]), end="")
    else:
        print_table(header, rows)
    if args.save:
        write_results(results, args.save)
    if figure := args.figure or (args.logs[0].is_dir() and args.logs[0] / "curves.png"):
        reports.draw_curves(results, args.statistic, args.metric, figure)
        Console(stderr=True, markup=False).print(f"Learning curves: {figure}", soft_wrap=True)
