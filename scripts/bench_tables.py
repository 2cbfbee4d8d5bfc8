"""Time and peak memory of ``Demonstrations.from_table``, on long files and on wide ones.

Each file is read in a fresh process, whose peak includes PyTorch. Times are CPU seconds.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

# Rows, columns of numbers, and whether the file has a historian's faults.
TABLES = [(1_000_000, 11, False), (1_000_000, 11, True), (2000, 250, True), (2000, 1000, True), (2000, 4000, True)]


def write(path: Path, n_rows: int, n_columns: int, has_faults: bool) -> None:
    """The faults are 2% bad rows, five gaps, dates with the day first, and the newest row on top."""
    rng = np.random.default_rng(0)
    cells = np.array([f"{value:.4f}" for value in rng.normal(50, 10, 100_000)], object)
    cells = cells[rng.integers(len(cells), size=(n_rows, n_columns))]
    seconds = np.arange(n_rows)
    if has_faults:
        bad = rng.choice(n_rows, n_rows // 50, replace=False)
        cells[bad, rng.integers(n_columns, size=len(bad))] = rng.choice(["", "Bad Input", "-9999"], len(bad))
        cells, seconds = cells[::-1], (seconds + 600 * (6 * seconds // n_rows))[::-1]
    times = pd.to_datetime(seconds, unit="s", origin="2024-03-13").astype(str)
    with path.open("w") as file:
        file.write(",".join(["time", *(f"tag_{column}" for column in range(n_columns))]) + "\n")
        for stamp, row in zip(times, cells, strict=True):
            stamp = f"{stamp[8:10]}/{stamp[5:7]}/{stamp[:4]}{stamp[10:]}" if has_faults else stamp
            file.write(f"{stamp},{','.join(row)}\n")


def read(path: Path, n_columns: int) -> tuple[int, float, float]:
    from sb3_ext.demonstrations import Demonstrations

    warnings.simplefilter("ignore")
    names, start = [f"tag_{column}" for column in range(n_columns)], time.process_time()
    data = Demonstrations.from_table(path, names[3:], names[:2], names[2])
    return len(data), time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| Rows | Columns | Faults | Steps kept | Seconds | MiB |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        path = Path(folder, "logs.csv")
        for n_rows, n_columns, has_faults in TABLES:
            pool.apply(write, (path, n_rows, n_columns, has_faults))
            n_steps, seconds, peak = pool.apply(read, (path, n_columns))
            print(
                f"| {n_rows:,} | {n_columns:,} | {'yes' if has_faults else 'no'} | {n_steps:,} | {seconds:.1f} | {peak:.0f} |"
            )


if __name__ == "__main__":
    main()
