"""Two reward workers beside verl's reward loop, RQ, a bare streams loop, and the limits that the work sets."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.peers import on_rq
from benchmarks.processes import COMMAND, memory_of, peer_command, result_in
from benchmarks.report import REPEATS, row
from benchmarks.streams import REWARDS, bench, entries, samples
from benchmarks.workload import JUDGED, MODEL, latencies
from rewardstream import Client

TRIVIAL = 30_000

Figures = dict[str, float]


def ours() -> Figures:
    with bench() as on:
        on.start_ours(2)
        on.rate("trivial", 512)
        idle = on.round_trips(500)[50:]
        figures = {"median": np.median(idle), "p99": np.percentile(idle, 99)}
        workers = [worker.pid for worker in on.workers]
        figures |= {"worker_memory": memory_of(workers) / 2, "memory": memory_of([*workers, on.server.pid])}
        before = on.client.info()
        figures["trivial"] = on.rate("trivial", TRIVIAL)
        after = on.client.info()
        busy = sum(after[key] - before[key] for key in ("used_cpu_sys_main_thread", "used_cpu_user_main_thread"))
        figures["redis"] = TRIVIAL / busy
        with Client.connect(on.url, "bench") as client:
            figures["client"] = client_rate(client, 8)
        figures["cpu"] = on.rate("cpu", 2048)
    with bench() as on:
        on.start_ours(2, concurrency=JUDGED)  # verl has no limit
        return figures | {"judge": on.rate("judge", JUDGED, in_flight=JUDGED)}


def client_rate(client: Client, rounds: int) -> float:
    client.score(samples("trivial")[:64])
    began = time.perf_counter()
    scores = client.score(samples("trivial") * rounds)
    assert all(score.status == "scored" for score in scores)
    return len(scores) / (time.perf_counter() - began)


def start_up() -> Figures:
    """The whole of `rewardstream score` on one row, with its Redis and two workers, until it writes the score."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "row.jsonl")).write_text('{"response": "e", "ground_truth": "e"}\n')
        command = [*COMMAND, "score", str(file), "--reward", f"{REWARDS}:compute_score", "--workers", "2"]
        began, unbuffered = time.perf_counter(), {**os.environ, "PYTHONUNBUFFERED": "1"}
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=unbuffered) as process:
            assert process.stdout and json.loads(process.stdout.readline())["reward"] == 1
            return {"start": time.perf_counter() - began}


def without_a_server() -> Figures:
    """What `Client.start` does on a machine that has no Redis."""
    path, os.environ["PATH"] = os.environ["PATH"], ""
    try:
        with Client.start({"reward": f"{REWARDS}:compute_score"}, workers=2) as client:
            return {"fakeredis": client_rate(client, 1)}
    finally:
        os.environ["PATH"] = path


def floors() -> Figures:
    figures = {}
    for name, options in (("floor", ["tokens"]), ("text floor", [])):
        with bench() as on:
            on.start_floor(2, *options)
            on.rate("trivial", 512)
            figures[name] = on.rate("trivial", TRIVIAL)
    with bench() as on:
        for _ in range(2):
            on.start([sys.executable, "-m", "benchmarks.peers.on_rq", on.url])
        on_rq.rate(on.url, entries("trivial"), 128)
        return figures | {"rq": on_rq.rate(on.url, entries("trivial"), 1024)}


def verl(command: list[str]) -> Figures:
    from huggingface_hub import snapshot_download

    model, began = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt"]), time.time()
    script = Path(__file__).parent / "peers/on_verl.py"
    done = subprocess.run([*command, script, model, REWARDS], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    figures = result_in(done.stdout)
    return {f"verl {key}": value for key, value in {**figures, "start": figures["first_score_at"] - began}.items()}


def main() -> None:
    command, found = peer_command("TEST_VERL"), defaultdict(list)
    for _ in range(REPEATS):
        limits = {"cores": 2 / 0.005, "latencies": JUDGED / max(latencies(JUDGED))}
        figures = ours() | floors() | start_up() | without_a_server() | limits | (verl(command) if command else {})
        for key, value in figures.items():
            found[key].append(value)
    trivial, cpu, judge = "Trivial reward, samples a second", "5 ms of CPU, samples a second", "Judge, samples a second"
    for work, key, peer, other in (
        (trivial, "trivial", "verl, streaming", "verl trivial streaming"),
        (trivial, "trivial", "verl, batch", "verl trivial batch"),
        (trivial, "trivial", "RQ", "rq"),
        (trivial, "trivial", "bare loop, decoding all", "floor"),
        (trivial, "trivial", "bare loop, decoding the text", "text floor"),
        (trivial, "trivial", "a core of Redis", "redis"),
        ("The same through `Client`", "client", "verl, batch", "verl trivial batch"),
        ("The same without a Redis server", "fakeredis", "`Client` on Redis", "client"),
        (cpu, "cpu", "two cores", "cores"),
        (cpu, "cpu", "verl, batch", "verl cpu batch"),
        (judge, "judge", "the slowest call", "latencies"),
        (judge, "judge", "verl, batch", "verl judge batch"),
        ("Idle round trip, median ms", "median", "verl", "verl median"),
        ("Idle round trip, p99 ms", "p99", "verl", "verl p99"),
        ("Start to first score, s", "start", "verl", "verl start"),
        ("A worker with its children, MB", "worker_memory", "a worker of verl", "verl worker_memory"),
        ("Two workers and Redis, MB", "memory", "verl with Ray", "verl memory"),
    ):
        row(work, found[key], peer, found[other])
