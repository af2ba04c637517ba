"""Printing ratios with their spread."""

import os
import statistics
from collections.abc import Sequence

REPEATS = int(os.environ.get("BENCH_REPEATS", 3))
HEADER = "| Work | Ours | Beside | Ratio (range) |\n| --- | --- | --- | --- |"


def row(work: str, ours: Sequence[float], peer: str, theirs: Sequence[float]) -> None:
    """Print a table row with both medians, and the ratios of the measurements that were made in the same round."""
    if not theirs:
        print(f"| {work} | {number(statistics.median(ours))} | {peer}: not run | |", flush=True)
        return
    ratios = sorted(a / b for a, b in zip(ours, theirs, strict=True))
    middle = (number(statistics.median(values)) for values in (ours, theirs, ratios))
    spread = f"{number(ratios[0])} to {number(ratios[-1])}"
    print("| {} | {} | {}: {} | {} ({}) |".format(work, next(middle), peer, *middle, spread), flush=True)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
