"""The accuracy that the quickstart reaches on rollouts with a long tail and a lookahead, beside its usual accuracy."""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.support import long_tail
from benchmarks.support.report import REPEATS, row
from benchmarks.training.quickstart import run

_AGENTS = {"waits": {"use": f"{long_tail.__file__}:long_tail"}}
DELAYED = (f"agents={json.dumps(_AGENTS)}", "trainer.lookahead=2", "trainer.max_staleness=64")


def accuracy(seed: int, *overrides: str) -> float:
    """Runs the quickstart, and returns its held-out accuracy at the end."""
    with tempfile.TemporaryDirectory() as name:
        lines, _, _ = run(Path(name), f"seed={seed}", *overrides)
    steps = [line for line in lines if "time/step" in line]
    print(
        f"Seed {seed}, {'with' if overrides else 'without'} delays: eval/correct {lines[-1]['eval/correct']:.3f}, at a "
        f"staleness of {statistics.mean(line['staleness/mean'] for line in steps):.2f}, "
        f"and at most {max(line['staleness/max'] for line in steps)}",
        file=sys.stderr,
    )
    return lines[-1]["eval/correct"]


def main() -> None:
    delayed, plain = zip(*((accuracy(seed, *DELAYED), accuracy(seed)) for seed in range(REPEATS)), strict=True)
    row("The quickstart with a long tail, eval/correct", delayed, "without delays", plain)
