"""Two reward workers beside verl's reward loop, RQ, a bare streams loop, and the limits that the work sets."""

import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.peers import on_rq
from benchmarks.support.callers import through_clients, through_score, without_redis
from benchmarks.support.processes import memory_of, peer_command, result_in
from benchmarks.support.report import REPEATS, row
from benchmarks.support.streams import REWARDS, bench, entries
from benchmarks.support.workload import JUDGED, MODEL, latencies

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
        figures |= through_clients(on)
        figures["cpu"] = on.rate("cpu", 2048)
    with bench() as on:
        on.start_ours(2, concurrency=JUDGED)  # verl has no limit
        return figures | {"judge": on.rate("judge", JUDGED, in_flight=JUDGED)}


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
    script = Path(__file__).parents[1] / "peers/on_verl.py"
    done = subprocess.run([*command, script, model, REWARDS], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    figures = result_in(done.stdout)
    return {f"verl {key}": value for key, value in {**figures, "start": figures["first_score_at"] - began}.items()}


def main() -> None:
    command, found = peer_command("TEST_VERL"), defaultdict(list)
    for _ in range(REPEATS):
        limits = {"cores": 2 / 0.005, "latencies": JUDGED / max(latencies(JUDGED))}
        figures = (
            ours() | floors() | through_score(TRIVIAL) | without_redis() | limits | (verl(command) if command else {})
        )
        for key, value in figures.items():
            found[key].append(value)
    file, trivial = "`score` on a file, samples a second", "Ready-made entries, samples a second"
    cpu, judge = "5 ms of CPU, samples a second", "Judge, samples a second"
    for work, key, peer, other in (
        (file, "file", "verl, streaming", "verl trivial streaming"),
        (file, "file", "verl, batch", "verl trivial batch"),
        ("`Client`, samples a second", "client", "verl, batch", "verl trivial batch"),
        ("HTTP, 32 batches of 64 at a time", "http", "`Client`", "client"),
        ("HTTP, one batch of 64 at a time", "http in turn", "`Client`, likewise", "client in turn"),
        ("HTTP, 512 single samples at a time", "http singles", "verl, streaming", "verl trivial streaming"),
        ("`Client` without a Redis server", "fakeredis", "`Client`", "client"),
        (trivial, "trivial", "verl, streaming", "verl trivial streaming"),
        (trivial, "trivial", "verl, batch", "verl trivial batch"),
        (trivial, "trivial", "RQ", "rq"),
        (trivial, "trivial", "bare loop, decoding all", "floor"),
        (trivial, "trivial", "bare loop, decoding the text", "text floor"),
        (trivial, "trivial", "a core of Redis", "redis"),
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
