"""Printing ratios with their spread, and measuring memory."""

import contextlib
import os
import shlex
import statistics
import sys
from collections.abc import Iterable, Sequence

import psutil

COMMAND = [sys.executable, "-P", "-m", "rewardstream"]
REPEATS = int(os.environ.get("BENCH_REPEATS", 3))
HEADER = "| Work | Ours | Beside | Ratio (range) |\n| --- | --- | --- | --- |"


def row(work: str, ours: Sequence[float], peer: str, theirs: Sequence[float]) -> None:
    """Medians. Each ratio is of two measurements of the same round."""
    ratios = sorted(a / b for a, b in zip(ours, theirs, strict=True))
    middle = (number(statistics.median(values)) for values in (ours, theirs, ratios))
    spread = f"{number(ratios[0])} to {number(ratios[-1])}"
    print("| {} | {} | {}: {} | {} ({}) |".format(work, next(middle), peer, *middle, spread), flush=True)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def peer_command(variable: str) -> list[str]:
    if not (command := shlex.split(os.environ.get(variable, ""))):
        print(f"{variable} is not set, so that peer is left out.", file=sys.stderr)
    return command


def memory_of(pids: Iterable[int]) -> float:
    """In MB, with their descendants. Proportional set sizes count a shared page once. Needs Linux."""
    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            for member in ((process := psutil.Process(pid)), *process.children(recursive=True)):
                total += member.memory_full_info().pss
    return total / 1e6
