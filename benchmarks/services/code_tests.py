"""The reward `code`, beside the plain way to run untrusted code: one fresh interpreter for each run."""

import json
import os
import site
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.support.report import REPEATS, row
from infra.sandbox.bubblewrap import bubblewrap_options
from reward_workers.builtins.code.reward import Code
from rewardstream import Sample

HUMANEVAL = Path(os.environ.get("TEST_DATA", "../shared/data")) / "humaneval.jsonl"
PYTHON = [str(Path(sys.executable).resolve()), "-S", "-c"]
PROGRAM = "n = int(input())\nprint(sum(map(int, input().split())) % n)"
INPUTS = [f"{n}\n{' '.join(map(str, range(n)))}\n" for n in range(1, 101)]
OUTPUTS = [f"{sum(range(n)) % n}\n" for n in range(1, 101)]
SOLUTIONS = 5


def main() -> None:
    reward = Code(reward_timeout=60)
    many_inputs(reward)
    if HUMANEVAL.exists():
        humaneval(reward)


def many_inputs(reward: Code) -> None:
    """The interpreters that this is compared with have no sandbox, and skip `site`, so they start as fast as can be."""
    sample = Sample(response=PROGRAM, ground_truth={"inputs": INPUTS, "outputs": OUTPUTS})

    def fresh() -> bool:
        return [subprocess.check_output([*PYTHON, PROGRAM], input=given, text=True) for given in INPUTS] == OUTPUTS

    ours, theirs = rates([lambda: reward(sample)["score"]] * SOLUTIONS, [fresh] * SOLUTIONS)
    row("`code`, 100 small input tests, solutions a second", ours, "an interpreter for each test", theirs)


def humaneval(reward: Code) -> None:
    """The floor runs a solution and its tests in one sandboxed interpreter, where the solution could cheat."""
    problems = [json.loads(line) for line in HUMANEVAL.read_text(encoding="utf-8").splitlines()]
    sandboxed = ["bwrap", *bubblewrap_options(site.getsitepackages(), with_sizes=True), "--", *PYTHON]

    def ours(problem: dict[str, str]) -> Callable[[], object]:
        fields = {"response": problem["canonical_solution"], "ground_truth": problem["test"], "extra": problem}
        return lambda: reward(Sample(prompt=problem["prompt"], **fields))["score"]

    def floor(problem: dict[str, str]) -> Callable[[], object]:
        program = "{prompt}{canonical_solution}\n{test}\ncheck({entry_point})".format(**problem)
        return lambda: subprocess.run([*sandboxed, program], stdout=subprocess.DEVNULL).returncode == 0

    found = rates(list(map(ours, problems)), list(map(floor, problems)))
    row("`code`, HumanEval, solutions a second", found[0], "one sandboxed interpreter", found[1])


def rates(*ways: list[Callable[[], object]]) -> list[list[float]]:
    """Return each way's gradings a second in each round. Every grading must be a pass."""
    found: list[list[float]] = [[] for _ in ways]
    for _ in range(REPEATS):
        for gradings, measured in zip(ways, found, strict=True):
            began = time.perf_counter()
            assert all(grade() for grade in gradings)
            measured.append(len(gradings) / (time.perf_counter() - began))
    return found
