"""The bytes that a run stores, and the memory that its roles need, for rows with 2 MiB of tests in groups of 16."""

import base64
import contextlib
import json
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.support import letter_game
from benchmarks.support.processes import COMMAND
from benchmarks.support.report import row
from benchmarks.support.streams import REWARDS, bench

GROUPS, GROUP_SIZE, STEPS, TEST_BYTES = 32, 16, 2, 2 * 2**20
ROLES = {"trainer": "The trainer", "agent-worker": "The agent worker", "reward-worker": "The reward worker"}


def write_project(folder: Path, url: str, test_bytes: int) -> Path:
    """The tests are random characters out of 85, which no compression makes smaller than 0.8 of their size."""
    letter_game.save_untrained_player(folder / "model", 0)
    with (folder / "train.jsonl").open("w") as file:
        for number in range(GROUPS * STEPS):
            tests = base64.b85encode(random.Random(number).randbytes(test_bytes * 4 // 5)).decode()
            file.write(json.dumps({"prompt": "a?", "ground_truth": tests, "length": len(tests)}) + "\n")
    config = {
        "run": "bench",
        "output": "out",
        "redis": {"url": url},
        "model": {"name": str(folder / "model")},
        "data": {"train": "train.jsonl"},
        "rollout": {"group_size": GROUP_SIZE, "max_new_tokens": 8},
        "rewards": {"tests": f"{REWARDS}:reads_its_tests"},
        "trainer": {"steps": STEPS, "groups_per_step": GROUPS, "max_staleness": STEPS - 1, "max_failed": 0},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder / "config.yaml"


def measure(test_bytes: int) -> Counter[str]:
    """Returns the peak bytes of each store and each role in a run that has all its rows in flight at once."""
    peaks = Counter[str]()
    with bench() as on, (on.folder / "log").open("w+") as log:
        config, empty = write_project(on.folder, on.url, test_bytes), on.client.info()["used_memory"]
        with psutil.Popen([*COMMAND, "run", str(config)], stdout=subprocess.DEVNULL, stderr=log) as run:
            while run.poll() is None:
                with contextlib.suppress(psutil.Error, OSError):
                    now = {str(path): path.stat().st_size for path in on.folder.glob("out/journal/*.msgpack")}
                    for child in run.children():
                        for role in ROLES.keys() & child.cmdline():
                            now[role] = sum(map(peak_resident_bytes, [child, *child.children()]))
                    peaks |= Counter(now)
                time.sleep(0.02)
        if run.returncode:
            sys.exit((on.folder / "log").read_text())
        journal = [size for name, size in peaks.items() if name.endswith(".msgpack")]
        peaks["journal"] = sum(journal) * STEPS // len(journal)  # The last step's file may come and go unseen.
        peaks["redis"] = on.client.info()["used_memory_peak"] - empty
        peaks["archive"] = sum(path.stat().st_size for path in on.folder.glob("out/archive/*"))
        peaks["data"] = (on.folder / "train.jsonl").stat().st_size
    return peaks


def peak_resident_bytes(process: psutil.Process) -> int:
    """This needs Linux."""
    return 1024 * int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def main() -> None:
    large, small = measure(TEST_BYTES), measure(100)
    one_copy = [large["data"] / 1e6]
    for name, title in {"redis": "Redis at its peak", "journal": "The journal", "archive": "The archive"}.items():
        row(f"{title}, MB", [large[name] / 1e6], "one copy of the rows", one_copy)
    for role, title in ROLES.items():
        row(f"{title}, peak MB more than on small rows", [(large[role] - small[role]) / 1e6], "one copy", one_copy)
