"""The samples that distillation needs to learn the quickstart's task, beside those that GRPO needs.

Each method's learning rate is chosen on seed 0, and is then used on the other seeds. A run is stopped once it has
learned the task, or has used as many samples as a better rate needed. With BENCH_FOLDER, the teacher and the results
of finished runs are kept there, so that an interrupted benchmark can go on.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.support.processes import COMMAND
from benchmarks.support.report import REPEATS, row

EXAMPLE = Path(__file__).parents[2] / "examples/distillation/config.yaml"
TARGET, WINDOW = 0.9, 128
"""The task is learned when this share of the last so many training samples is right."""
MAX_SAMPLES = 2560
TEACHER_RUN = ("GRPO", 1e-5, 0)
"""The quickstart's own learning rate and seed. That run goes on to the quickstart's last step, and is the teacher."""


class Method(NamedTuple):
    """A way to learn the task, with the learning rates to try."""

    name: str
    config: str
    samples_per_step: int
    rates: tuple[float, ...]


GRPO = Method("GRPO", "quickstart/config.yaml", 64, (1e-5, 2e-5, 4e-5))
DISTILLATION = Method("distillation", "config.yaml", 8, (3e-5, 2e-5, 4e-5))


class Experiment:
    """The runs of the benchmark, in a folder that is laid out as the example is."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        subprocess.run([*COMMAND, "init", folder / "quickstart"], check=True, capture_output=True)
        shutil.copy(EXAMPLE, folder)

    def best_counts(self, method: Method) -> list[int | None]:
        """Returns the samples that each seed needs at the best rate, or None for a seed that does not learn."""
        best, fewest = method.rates[0], None
        for rate in method.rates:
            count = self.samples_needed(method, rate, 0, (fewest or MAX_SAMPLES + 1) - 1)
            best, fewest = (rate, count) if count else (best, fewest)
        return [fewest, *(self.samples_needed(method, best, seed, MAX_SAMPLES) for seed in range(1, REPEATS))]

    def samples_needed(self, method: Method, rate: float, seed: int, limit: int) -> int | None:
        """Returns the samples after which a run has learned the task, or None if `limit` samples are too few."""
        kept = self._folder / f"{method.name}-{rate:g}-{seed}.json"
        if not kept.exists():
            kept.write_text(json.dumps(self._measure(method, rate, seed, limit)))
        result = json.loads(kept.read_text())
        count, trained = samples_to_learn(result["correct"], method), len(result["correct"]) * method.samples_per_step
        outcome = f"{count} samples, and eval/correct is {result['held_out']} after" if count else "not learned in"
        print(f"{method.name} at {rate:g}, seed {seed}: {outcome} {trained}", file=sys.stderr)
        return count if count and count <= limit else None

    def _measure(self, method: Method, rate: float, seed: int, limit: int) -> dict[str, Any]:
        """Trains, and returns the share of right samples in each step, and the held-out accuracy at the end."""
        is_teacher = (method.name, rate, seed) == TEACHER_RUN
        output = self._folder / ("quickstart/runs/quickstart" if is_teacher else f"{method.name}-{rate:g}-{seed}")
        command = [*COMMAND, "run", "--fresh", self._folder / method.config, f"output={output}", f"seed={seed}"]
        command += [f"trainer.learning_rate={rate:f}", "trainer.max_staleness=0", "data.eval=[]"]
        command += [] if is_teacher else [f"trainer.steps={limit // method.samples_per_step}"]
        shutil.rmtree(output, ignore_errors=True)
        with tempfile.TemporaryFile("w+") as log:
            with subprocess.Popen(command, stdout=log, stderr=log) as run:
                while run.poll() is None and (is_teacher or not samples_to_learn(_correct_by_step(output), method)):
                    time.sleep(0.2)
                has_failed = bool(run.returncode)
                run.terminate()  # The trainer then saves a checkpoint.
            if has_failed:
                log.seek(0)
                sys.exit(log.read())
        correct = _correct_by_step(output)
        held_out = self._evaluate(output) if samples_to_learn(correct, method) else None
        if not is_teacher:
            shutil.rmtree(output)  # A checkpoint takes over a gigabyte.
        return {"correct": correct, "held_out": held_out}

    def _evaluate(self, output: Path) -> float:
        """Returns the greedy accuracy of a run's last checkpoint on the quickstart's held-out questions."""
        command = [*COMMAND, "eval", self._folder / GRPO.config, f"output={output}"]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["eval/correct"]


def samples_to_learn(correct: list[float], method: Method) -> int | None:
    """Returns the number of samples up to the end of the first window that reaches the target."""
    steps = WINDOW // method.samples_per_step
    ends = (end for end in range(steps, len(correct) + 1) if statistics.mean(correct[end - steps : end]) >= TARGET)
    return next((end * method.samples_per_step for end in ends), None)


def _correct_by_step(output: Path) -> list[float]:
    path = output / "metrics.jsonl"
    lines = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
    return [line["reward/correct"] for line in lines if "reward/correct" in line]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        experiment = Experiment(Path(os.environ.get("BENCH_FOLDER", scratch)).absolute())
        grpo, distillation = experiment.best_counts(GRPO), experiment.best_counts(DISTILLATION)
    if None in (*grpo, *distillation):
        sys.exit(f"a seed did not learn in {MAX_SAMPLES} samples: GRPO {grpo}, distillation {distillation}")
    row(f"Distillation, samples until {TARGET} are right", distillation, "GRPO", grpo)
