"""Whether memory stays flat over a million samples, and whether `score` grows no faster than its file."""

import json
import tempfile
import time
from pathlib import Path

from benchmarks.support.processes import COMMAND, memory_of, watched
from benchmarks.support.report import row
from benchmarks.support.streams import KEYS, bench
from rewardstream import Client, Sample

CHUNK = 10_000


def through_the_workers() -> None:
    """Each 10,000 samples come from a new client, and a worker is killed and replaced after each 100,000."""
    samples = [Sample(prompt=f"{n // 8}", response="word " * 200, ground_truth="e") for n in range(CHUNK)]
    found: dict[str, list[float]] = {}
    with bench() as on:
        on.start_ours(3)
        for hundreds in range(1, 11):
            for _ in range(100_000 // CHUNK):
                with Client.connect(on.url, "bench") as client:
                    assert all(score.status == "scored" for score in client.score(samples))
            if hundreds in (1, 10):
                while len(on.client.xinfo_consumers(KEYS.trajectories, "pool:default")) > 3 and not _is_late(on.folder):
                    time.sleep(1)
                now = {
                    "Two workers, MB": memory_of(worker.pid for worker in on.workers[:2]),
                    "Redis's data, MB": on.client.info()["used_memory"] / 1e6,
                    "Redis's process, MB": on.client.info()["used_memory_rss"] / 1e6,
                    "Keys": on.client.dbsize(),
                    "Consumers": len(on.client.xinfo_consumers(KEYS.trajectories, "pool:default")),
                }
                found = {key: [value, *found.get(key, [])] for key, value in now.items()}
            if hundreds < 9:
                on.workers.pop().kill()
                on.start_ours(1)
    for key, (last, first) in found.items():
        row(f"{key}, after 1,000,000 samples", [last], "after 100,000", [first])


def _is_late(folder: Path) -> bool:
    """A dead worker's consumer is to be gone two leases after the last start of a worker."""
    return time.time() - (folder / "config.yaml").stat().st_mtime > 70


def score_a_file(rows: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        line = json.dumps({"response": "word " * 200, "ground_truth": "e"}) + "\n"
        (file := Path(folder, "rows.jsonl")).write_text(line * rows)
        command = [*COMMAND, "score", file, "--reward", "exact", "--out", Path(folder, "scores.jsonl")]
        return watched(command, every=0.2)[:2]


def main() -> None:
    through_the_workers()
    for unit, few, many in zip(("s", "peak MB"), score_a_file(30_000), score_a_file(300_000), strict=True):
        row(f"`score` on 300,000 rows, {unit}", [many], "30,000 rows", [few])
