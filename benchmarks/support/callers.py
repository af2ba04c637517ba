"""Scoring as a user calls it: `rewardstream score`, `Client` and the HTTP API. The caller's own work is in the time."""

import asyncio
import json
import os
import subprocess
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from benchmarks.support.processes import COMMAND
from benchmarks.support.streams import REWARDS, Bench, samples
from rewardstream import Client

_CALLED = 16_384


def through_score(rows: int) -> dict[str, float]:
    """Times the whole of `rewardstream score`, with its own Redis and two workers, on many rows and on one."""
    lines = [
        json.dumps({key: getattr(sample, key) for key in ("prompt", "response", "ground_truth", "data_source")}) + "\n"
        for sample in samples("trivial")
    ]
    with tempfile.TemporaryDirectory() as folder:
        file, out = Path(folder, "rows.jsonl"), Path(folder, "scores.jsonl")
        command = [*COMMAND, "score", str(file), "--reward", f"{REWARDS}:compute_score", "--workers", "2"]
        with file.open("w") as written:
            written.writelines(islice(cycle(lines), rows))
        began = time.perf_counter()
        subprocess.run([*command, "--out", str(out)], stderr=subprocess.DEVNULL, check=True)
        rate = rows / (time.perf_counter() - began)
        assert out.read_text().count('"scored"') == rows

        file.write_text(lines[0])
        began, unbuffered = time.perf_counter(), {**os.environ, "PYTHONUNBUFFERED": "1"}
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=unbuffered) as process:
            assert process.stdout and json.loads(process.stdout.readline())["status"] == "scored"
            return {"file": rate, "start": time.perf_counter() - began}


def through_clients(on: Bench) -> dict[str, float]:
    """Times `Client` straight through Redis, and through the HTTP API, on the same workers."""
    with Client.connect(on.url, "bench") as direct, Client.connect(on.start_server()) as over_http:
        return {
            "client": _rate(direct, _CALLED, batch=_CALLED, at_once=1),
            "http": _rate(over_http, _CALLED, batch=64, at_once=32),
            "client in turn": _rate(direct, _CALLED // 4, batch=64, at_once=1),
            "http in turn": _rate(over_http, _CALLED // 4, batch=64, at_once=1),
            "http singles": _rate(over_http, _CALLED // 4, batch=1, at_once=512),
        }


def without_redis() -> dict[str, float]:
    """Times what `Client.start` does on a machine that has no Redis."""
    path, os.environ["PATH"] = os.environ["PATH"], ""
    try:
        with Client.start({"reward": f"{REWARDS}:compute_score"}, workers=2) as client:
            return {"fakeredis": _rate(client, 2048, batch=2048, at_once=1)}
    finally:
        os.environ["PATH"] = path


def _rate(client: Client, count: int, *, batch: int, at_once: int) -> float:
    """Returns samples a second, when `at_once` calls of `batch` samples each are open until `count` are scored."""
    given = list(islice(cycle(samples("trivial")), count))
    starts = iter(range(0, count, batch))

    async def keep_calling() -> None:
        for start in starts:
            assert all(score.status == "scored" for score in await client.ascore(given[start : start + batch]))

    async def call_all() -> None:
        await asyncio.gather(*(keep_calling() for _ in range(at_once)))

    client.score(given[:64])
    began = time.perf_counter()
    asyncio.run(call_all())
    return count / (time.perf_counter() - began)
