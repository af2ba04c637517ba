"""Training with a judge that takes as long as the rest of a step: with staleness, and without."""

import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.support.report import REPEATS, row
from benchmarks.support.streams import REWARDS
from benchmarks.training.quickstart import run

WARM_UP, STEPS = 2, 6


def step_seconds(folder: Path, judge_seconds: float, staleness: int) -> float:
    """Returns the mean seconds of a step of the quickstart, with two groups and a judge that takes `judge_seconds`."""
    judge = {"use": f"{REWARDS}:slow_judge", "kwargs": {"seconds": judge_seconds}}
    overrides = [f"rewards.format={json.dumps(judge)}", f"trainer.max_staleness={staleness}", "data.eval=[]"]
    overrides += [
        f"trainer.steps={WARM_UP + STEPS + staleness}",
        "trainer.groups_per_step=2",
        "trainer.learning_rate=1e-8",
    ]
    return statistics.mean(line["time/step"] for line in run(folder, *overrides)[0][WARM_UP : WARM_UP + STEPS])


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        rest = step_seconds(folder := Path(name), 0, 0)
        rates = [[60 / step_seconds(folder, rest, staleness) for staleness in (1, 0)] for _ in range(REPEATS)]
    overlapped, in_turn = zip(*rates, strict=True)
    row("Training with a slow judge, steps a minute", overlapped, "`max_staleness: 0`", in_turn)
