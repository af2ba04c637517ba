"""Training on rollouts with a long tail: with a lookahead, beside steps that take their prompts in order.

The model is tiny, so the time of a step is nearly all waiting.
"""

import json
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.support import letter_game, long_tail
from benchmarks.support.processes import COMMAND, watched
from benchmarks.support.report import REPEATS, row

GROUPS, GROUP_SIZE, STEPS = 8, 4, 200
EVEN_SECONDS, EVEN_STALENESS, EVEN_STEPS = 2.0, 4, 50


def train(folder: Path, agent: dict[str, Any], **trainer: int) -> list[dict[str, Any]]:
    """Runs the agent with these settings of the trainer, and returns the metrics of each step."""
    config = {
        "output": "out",
        "model": {"name": "./model"},
        "data": {"train": "train.jsonl"},
        "agents": {"waits": agent},
        "rewards": {"noise": f"{long_tail.__file__}:noise"},
        "rollout": {"group_size": GROUP_SIZE, "max_new_tokens": 4},
        "trainer": {"groups_per_step": GROUPS, **trainer},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    watched([*COMMAND, "run", "--fresh", folder / "config.yaml"], every=2)
    return [json.loads(line) for line in (folder / "out/metrics.jsonl").open()]


def mean(steps: list[dict[str, Any]], key: str) -> float:
    return statistics.mean(line[key] for line in steps)


def describe(name: str, folder: Path, steps: list[dict[str, Any]]) -> None:
    """Prints a run's staleness and waits, and how often the quick and the slow prompts were trained on."""
    samples = [json.loads(line) for path in (folder / "out/archive").glob("*.jsonl") for line in path.open()]
    uses = Counter(sample["group"] for sample in samples)
    slow = {sample["group"] for sample in samples if sample["evidence"]["seconds"] > long_tail.SECONDS[0]}
    if uses != {f"train-{number}": GROUP_SIZE for number in range(STEPS * GROUPS)}:
        sys.exit(f"{name}: not every prompt was trained on exactly once")
    print(
        f"{name}: staleness {mean(steps, 'staleness/mean'):.2f}, at most {max(s['staleness/max'] for s in steps)}. "
        f"The trainer waited {mean(steps, 'time/wait') / mean(steps, 'time/step'):.0%} of the time. "
        f"Each of {len(slow)} slow and {len(uses) - len(slow)} quick prompts was trained on once",
        file=sys.stderr,
    )


def main() -> None:
    runs = {"lookahead": {"lookahead": 2, "max_staleness": 64}, "in order": {"max_staleness": 2}}
    rates: dict[str, list[float]] = {name: [] for name in runs}
    even = {"use": f"{long_tail.__file__}:even_wait", "kwargs": {"seconds": EVEN_SECONDS}}
    even_seconds = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        letter_game.save_untrained_player(folder / "model", seed=0)
        (folder / "train.jsonl").write_text('{"prompt": "?"}\n')
        for _ in range(REPEATS):
            for name, settings in runs.items():
                steps = train(folder, {"use": f"{long_tail.__file__}:long_tail"}, steps=STEPS, **settings)
                describe(name, folder, steps)
                rates[name].append(60 / mean(steps, "time/step"))
            even_seconds.append(mean(train(folder, even, steps=EVEN_STEPS, max_staleness=EVEN_STALENESS), "time/step"))
    row("A long tail, steps a minute", rates["lookahead"], "in order", rates["in order"])
    floor = [EVEN_SECONDS / (EVEN_STALENESS + 1)] * REPEATS
    row(f"Every rollout waits {EVEN_SECONDS:g} s, s a step", even_seconds, "the waits alone", floor)
