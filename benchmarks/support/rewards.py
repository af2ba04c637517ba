"""The rewards that are timed. Ours and verl load the same functions from this file."""

import asyncio
import time
from typing import Any


async def compute_score(data_source: str, solution_str: str, ground_truth: str, extra_info: dict[str, Any]) -> float:
    """It is async, which is verl's faster form. The data source says how much work it is."""
    if data_source == "cpu":
        end = time.thread_time() + 0.005
        while time.thread_time() < end:
            pass
    elif data_source == "judge":
        await asyncio.sleep(extra_info["seconds"])
    return float(solution_str.endswith(ground_truth))


def waits(sample: Any) -> float:
    time.sleep(0.02)
    return 1.0


def spins(sample: Any) -> float:
    end = time.thread_time() + 0.005
    while time.thread_time() < end:
        pass
    return 1.0


def sleeps(sample: Any) -> float:
    time.sleep(sample.extra["seconds"])
    return 1.0


async def slow_judge(sample: Any, seconds: float) -> float:
    """Its scores differ within every group, so that every step has the same work."""
    await asyncio.sleep(seconds)
    return hash(sample.response) % 1000 / 1000


def reads_its_tests(sample: Any) -> float:
    assert len(sample.ground_truth) == sample.extra["length"]
    return hash(sample.response) % 1000 / 1000
