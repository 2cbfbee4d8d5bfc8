"""The table and the learning curves of a report."""

import math
import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from sb3_ext.experiments.results import Result, common_curves, grouped
from sb3_ext.experiments.statistics import centre, spread, spread_name, steps_to_threshold


def _number(value: float | np.ndarray) -> str:
    value = float(value)
    if not math.isfinite(value):
        return "never" if value == math.inf else str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _steps_to(run: Result, metric: str, threshold: float, after: int) -> float:
    steps, sign = np.array(run.timesteps) - after, -1 if metric == "length" else 1
    return steps_to_threshold(
        steps[steps > 0].tolist(), (sign * np.array(run.curve(metric)))[steps > 0].tolist(), sign * threshold
    )


def table(
    results: list[Result], statistic: str, metric: str, threshold: float | None = None, after: int = 0
) -> list[list[str]]:
    """A header, then a row per environment and label, at the last step where all its seeds were evaluated."""
    counts = [len(runs) for labels in grouped(results).values() for runs in labels.values()]
    kinds = sorted({spread_name(count) for count in counts if count > 1}) or ["range"]
    rows = [
        ["Environment", "Run", "Step", f"{metric.capitalize()} per seed", f"{statistic} [{' or '.join(kinds)}]", "Seconds"]
    ]
    if threshold is not None:
        rows[0].append(f"Steps to {threshold:g}" + f" after {after:,}" * (after > 0))
    for env, labels in grouped(results).items():
        for label, runs in labels.items():
            steps, returns = common_curves(runs, metric)
            final = returns[:, -1]
            summary = _number(centre(final, statistic))
            if len(runs) > 1:
                summary += " [{}, {}]".format(*map(_number, spread(final, statistic)))
                summary += f" ({spread_name(len(runs))})" * (len(kinds) > 1)
            seconds = [run.seconds for run in runs if run.seconds is not None]
            wall_time = _number(float(np.median(seconds))) if seconds else ""
            rows.append([env, label, f"{steps[-1]:,}", " / ".join(map(_number, final)), summary, wall_time])
            if threshold is not None:
                rows[-1].append(" / ".join(_number(_steps_to(run, metric, threshold, after)) for run in runs))
    return rows


def markdown(rows: list[list[str]]) -> str:
    escaped = [
        [re.sub(r"([\\|<*`$&~]|\](?=\()|\b_|_\b)", r"\\\1", " ".join(cell.splitlines())) for cell in row] for row in rows
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in (escaped[0], ["---"] * len(rows[0]), *escaped[1:]))


def _as_text(label: str) -> str:
    return label.replace("$", r"\$")


def draw_curves(results: list[Result], statistic: str, metric: str, path: Path) -> None:
    """A panel per environment: the statistic over seeds, inside their range or its interval."""
    groups = grouped(results)
    colours = {label: f"C{i}" for i, label in enumerate(sorted({result.label for result in results}))}
    n_rows = math.ceil(len(groups) / 3)
    n_columns = math.ceil(len(groups) / n_rows)
    figure = Figure((max(5.2 * n_columns, 6.5), 3.8 * n_rows), layout="constrained")
    for index, (env, labels) in enumerate(groups.items(), start=1):
        axes = figure.add_subplot(n_rows, n_columns, index)
        for label, runs in labels.items():
            steps, returns = common_curves(runs, metric)
            band = f", {spread_name(len(runs))}" * (len(runs) > 1)
            # The space keeps a label that begins with an underscore in the legend.
            axes.plot(
                steps,
                centre(returns, statistic),
                ".-",
                color=colours[label],
                label=" " + _as_text(f"{label} (n={len(runs)}{band})"),
            )
            axes.fill_between(steps, *spread(returns, statistic), color=colours[label], alpha=0.15, linewidth=0)
        axes.set(title=_as_text(env), xlabel="Environment steps", ylabel=f"Evaluation {metric} ({statistic})")
        axes.locator_params("x", nbins=5)
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
