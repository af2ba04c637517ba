"""Two reward workers that several clients share: a sample's wait beside floods, and the time that cancelling takes."""

import signal
import subprocess
import sys
import time
from dataclasses import replace
from itertools import islice

import numpy as np

from benchmarks.support.report import REPEATS, row
from benchmarks.support.streams import KEYS, Bench, bench, samples
from infra.messages.sample import Sample, sample_kwargs
from infra.messages.values import pack, unpack
from rewardstream import Client

FLOODS, PROBES, QUEUED = 3, 150, 2048
SLOW_SECONDS = 1.0
GROUP = "pool:default"


def flood(url: str, file: str) -> None:
    """Keep a client's window full for ever. This runs in a process of its own."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs start with SIGINT ignored.
    with open(file, "rb") as content:
        batch = [Sample(**fields) for fields in unpack(content.read())]
    with Client.connect(url, "bench") as client:
        while True:
            client.score(batch * 16)


def start_flood(on: Bench, batch: list[Sample]) -> "subprocess.Popen[bytes]":
    (file := on.folder / "flood").write_bytes(pack([sample_kwargs(sample) for sample in batch]))
    return on.start([sys.executable, "-m", "benchmarks.services.sharing", on.url, str(file)])


def backlog(on: Bench) -> int:
    [group] = on.client.xinfo_groups(KEYS.trajectories)
    return int(group["lag"] + group["pending"])


def round_trips(client: Client, count: int) -> list[float]:
    """Return the times of single samples in ms. The pauses between them are random, so that they meet every phase."""
    times = []
    for sample, pause in zip(
        islice(samples("cpu"), count), np.random.RandomState(0).uniform(0, 0.03, count), strict=True
    ):
        time.sleep(pause)
        began = time.perf_counter()
        assert client.score([sample])[0].status == "scored"
        times.append(1000 * (time.perf_counter() - began))
    return times


def beside_floods(function: str) -> dict[str, float]:
    with bench() as on, Client.connect(on.url, "bench") as client:
        on.start_ours(2, function)
        idle = round_trips(client, 60)[10:]
        for _ in range(FLOODS):
            start_flood(on, samples("cpu")[:512])
        while backlog(on) < 0.9 * FLOODS * QUEUED:
            time.sleep(0.05)
        [before], began = on.client.xinfo_groups(KEYS.trajectories), time.perf_counter()
        busy = round_trips(client, PROBES)
        [after], seconds = on.client.xinfo_groups(KEYS.trajectories), time.perf_counter() - began
    rate = (after["entries-read"] - after["pending"] - before["entries-read"] + before["pending"]) / seconds
    return {"idle": np.percentile(idle, 99), "median": np.median(busy), "p99": np.percentile(busy, 99), "rate": rate}


def cancelling() -> dict[str, float]:
    """Return the seconds from a client's end until no entry of its queue is left, with a reward of one second."""
    batch = [replace(sample, extra={"seconds": SLOW_SECONDS}) for sample in samples("cpu")[:512]]
    figures = {}
    with bench() as on:
        on.start_ours(2, "sleeps")
        for name, number in (("closed", signal.SIGINT), ("killed", signal.SIGKILL)):
            program = start_flood(on, batch)
            while backlog(on) < QUEUED - 8:
                time.sleep(0.05)
            began = time.perf_counter()
            program.send_signal(number)
            while backlog(on):
                time.sleep(0.01)
            figures[name] = time.perf_counter() - began
    return figures


def main() -> None:
    for function, kind in (("spins", "sync"), ("compute_score", "async")):
        found = [beside_floods(function) for _ in range(REPEATS)]
        idle, median, p99, rate = ([each[key] for each in found] for key in ("idle", "median", "p99", "rate"))
        row(f"One sample beside three floods, {kind} reward of 5 ms, median ms", median, "idle, p99", idle)
        row("The same, p99 ms", p99, "idle, p99", idle)
        row("The floods meanwhile, samples a second", rate, "two cores", [2 / 0.005] * REPEATS)
    found = [cancelling() for _ in range(REPEATS)]
    for name in ("closed", "killed"):
        work = f"A client with {QUEUED:,} samples of 1 s is {name}: seconds until its queue is gone"
        row(work, [each[name] for each in found], "scoring them", [QUEUED * SLOW_SECONDS / 2] * REPEATS)


if __name__ == "__main__":
    flood(*sys.argv[1:])
