"""The samples that credit by turn needs to learn a game of several turns, beside those that GRPO needs.

Each method's learning rate is chosen on seed 0, and is then used on the other seeds.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.support import letter_game
from benchmarks.support.processes import COMMAND
from benchmarks.support.report import REPEATS, row

TARGET, WINDOW_STEPS = 0.9, 4
"""The game is learned when the mean return of that many steps in a row reaches the target."""
GROUPS, GROUP_SIZE, MAX_STEPS = 2, 8, 150
RATES = (5e-3, 1e-2, 2e-2, 4e-2, 2.5e-3)


def steps_to_learn(credit: str, rate: float, seed: int, limit: int) -> int | None:
    """Trains until the game is learned, and returns the number of steps, or None if `limit` steps are too few."""
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile("w+") as log:
        folder = Path(name)
        with subprocess.Popen([*COMMAND, "run", write_config(folder, credit, rate, seed, limit)], stderr=log) as run:
            while run.poll() is None and not first_step_at_target(folder):
                time.sleep(0.2)
            has_failed = bool(run.returncode)
            run.terminate()
        if has_failed:
            log.seek(0)
            sys.exit(log.read())
        steps = first_step_at_target(folder)
    print(f"credit {credit} at {rate:g}, seed {seed}: {steps or f'more than {limit}'} steps", file=sys.stderr)
    return steps


def write_config(folder: Path, credit: str, rate: float, seed: int, steps: int) -> Path:
    """A reply is rewarded at once, and does not change the later turns, so the discount is 0."""
    letter_game.save_untrained_player(folder / "model", seed)
    (folder / "train.jsonl").write_text('{"prompt": "?"}\n')
    trainer = {"steps": steps, "groups_per_step": GROUPS, "max_staleness": 0, "learning_rate": rate}
    config = {
        "output": "out",
        "seed": seed,
        "model": {"name": "./model"},
        "data": {"train": "train.jsonl"},
        "agents": {"game": {"use": "gym", "kwargs": {"env": f"{letter_game.__file__}:LetterGame"}}},
        "rewards": {"outcome": "environment"},
        "rollout": {"group_size": GROUP_SIZE, "max_new_tokens": 1},
        "trainer": trainer | {"credit": credit, "discount": 0},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder / "config.yaml"


def first_step_at_target(folder: Path) -> int | None:
    path = folder / "out/metrics.jsonl"
    returns = [json.loads(line)["reward/mean"] for line in (path.read_text().split("\n")[:-1] if path.exists() else ())]
    ends = range(WINDOW_STEPS, len(returns) + 1)
    return next((end for end in ends if statistics.mean(returns[end - WINDOW_STEPS : end]) >= TARGET), None)


def samples_at_the_best_rate(credit: str) -> list[int]:
    best, fewest = RATES[0], None
    for rate in RATES:
        if steps := steps_to_learn(credit, rate, 0, fewest - 1 if fewest else MAX_STEPS):
            best, fewest = rate, steps
    counts = [fewest, *(steps_to_learn(credit, best, seed, MAX_STEPS) for seed in range(1, REPEATS))]
    if None in counts:
        sys.exit(f"with credit {credit}, a seed did not learn in {MAX_STEPS} steps: {counts}")
    return [count * GROUPS * GROUP_SIZE for count in counts if count]


def main() -> None:
    by_turn, by_sample = map(samples_at_the_best_rate, ("turn", "sample"))
    row(f"A game of {letter_game.TURNS} turns, samples until a return of {TARGET}", by_turn, "GRPO", by_sample)
