"""Sharing this machine's cores between the processes that run a model."""

import os
from typing import NamedTuple


class Threads(NamedTuple):
    trainer: int
    agent_worker: int


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share_cores(cores: int, agent_workers: int, max_staleness: int) -> Threads:
    """Sampling and training get half each, or all if they take turns.

    They also get all of two cores: one side always waits for the other, and would leave half the machine idle.
    """
    sampling, training = (cores, cores) if max_staleness == 0 or cores <= 2 else (cores // 2, cores - cores // 2)
    return Threads(training, max(1, sampling // agent_workers))


def thread_environment(threads: int) -> dict[str, str]:
    """The user's own variables win. OpenMP's idle threads must soon stop spinning on a core that others need."""
    wanted = {"OMP_NUM_THREADS": str(threads), "GOMP_SPINCOUNT": "2000", "TOKENIZERS_PARALLELISM": "false"}
    return {name: os.environ.get(name, value) for name, value in wanted.items()}
