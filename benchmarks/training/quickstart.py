"""The quickstart on several seeds, beside TRL's `GRPOTrainer` at the same batch."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks.support.curve import learning_curve
from benchmarks.support.processes import COMMAND, peer_command, result_in, watched
from benchmarks.support.report import REPEATS, number, row
from benchmarks.support.workload import MODEL
from rewardstream.launcher.cores import thread_environment, usable_cores

TRL_STEPS = 2  # its steps all cost the same


def run(folder: Path, *overrides: str) -> tuple[list[dict[str, Any]], float, float]:
    """Runs the quickstart in the folder, and returns its metrics, its seconds and its peak memory."""
    if not (folder / "config.yaml").exists():
        subprocess.run([*COMMAND, "init", folder], check=True, capture_output=True)
    seconds, peak, _ = watched([*COMMAND, "run", "--fresh", folder / "config.yaml", *overrides], every=1)
    return [json.loads(line) for line in (folder / "runs/quickstart/metrics.jsonl").open()], seconds, peak


def reached(steps: list[dict[str, Any]], seconds: float, first_evaluation_end: float) -> str:
    """Returns the step and the time at which the share of right samples, averaged over three steps, reaches 0.9."""
    for last in range(3, len(steps) + 1):
        if statistics.mean(line["reward/correct"] for line in steps[last - 3 : last]) >= 0.9:
            return f"step {last}, after {number(first_evaluation_end + sum(s['time/step'] for s in steps[:last]))} s"
    return f"not in {number(seconds)} s"


def main() -> None:
    command, found = peer_command("TEST_TRL"), defaultdict(list)
    for seed in range(REPEATS):
        with tempfile.TemporaryDirectory() as name:
            began = time.time()
            lines, seconds, peak = run(folder := Path(name), f"seed={seed}")
            steps = [line for line in lines if "time/step" in line]
            before, after = (line["eval/correct"] for line in lines if "eval/correct" in line)
            start = (folder / "runs/quickstart/evaluations/000000.jsonl").stat().st_mtime - began
            print(
                f"Seed {seed}: eval/correct {before:.3f} → {after:.3f} in {seconds:.0f} s. "
                f"reward/correct is 0.9 at {reached(steps, seconds, start)}",
                file=sys.stderr,
            )
            if seed == 0 and (path := os.environ.get("BENCH_CURVE")):
                Path(path).write_text(learning_curve(lines))
            found["all"].append(statistics.mean(line["time/step"] for line in steps))
            found["early"].append(statistics.mean(line["time/step"] for line in steps[1:10]))
            found["memory"].append(peak)
            if command:
                script = Path(__file__).parents[1] / "peers/on_trl.py"
                variables = thread_environment(usable_cores())  # what `run` gives its roles
                trl = watched([*command, script, MODEL, folder, str(TRL_STEPS)], every=1, variables=variables)
                found["trl memory"].append(trl.peak_memory)
                found["trl"].append(result_in(trl.output))
    for work, key, other in (
        ("Quickstart, s a step", "all", "trl"),
        ("The same in steps 2 to 10, when most groups have signal", "early", "trl"),
        ("Quickstart, peak MB", "memory", "trl memory"),
    ):
        row(work, found[key], "TRL", found[other])
