"""Divides this machine's cores and GPUs between the processes that run a model."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from infra.errors import InputError


class ThreadCounts(NamedTuple):
    """The number of threads for the trainer, and for each agent worker."""

    trainer: int
    agent_worker: int


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share_cores(cores: int, agent_workers: int, lookahead: int) -> ThreadCounts:
    """Give half of the cores to sampling, and half to training.

    Both get all cores if they never run at the same time. Both also get all of a machine with two cores, because one
    side always waits for the other, and would leave half of that machine idle.
    """
    if lookahead == 0 or cores <= 2:
        sampling = training = cores
    else:
        sampling = cores // 2
        training = cores - sampling
    return ThreadCounts(training, max(1, sampling // agent_workers))


def thread_environment(threads: int) -> dict[str, str]:
    """Return the variables that tune a process's threads and allocator. A variable that the user has set is kept."""
    # Idle OpenMP threads must soon stop spinning on a core that other processes need.
    wanted = {"OMP_NUM_THREADS": str(threads), "GOMP_SPINCOUNT": "2000", "TOKENIZERS_PARALLELISM": "false"}
    # glibc would hand each step's tensors back to the kernel, and fault them in again for the next.
    wanted |= {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
    wanted |= {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # Larger tensors are then faulted in 2 MB at a time.
    return {name: os.environ.get(name, value) for name, value in wanted.items()}


def devices_of(devices: Sequence[int | str], replica: int, count: int = 1) -> list[int | str]:
    """Return the `count` devices of one replica. Replicas are assigned to `devices` in rotation."""
    return [devices[(replica * count + offset) % len(devices)] for offset in range(count)] if devices else []


def device_environment(devices: Sequence[int | str], replica: int, count: int = 1) -> dict[str, str]:
    """Return the variable that limits a replica to its devices. GPU numbers count within the GPUs already visible."""
    if not devices:
        return {}
    own = devices_of(devices, replica, count)
    gpus = [device for device in own if isinstance(device, int)]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not gpus or visible == "":
        return {"CUDA_VISIBLE_DEVICES": ""}
    if visible is not None and max(gpus) >= len(visible.split(",")):
        raise InputError(f"devices: there is no GPU {max(gpus)} among those of CUDA_VISIBLE_DEVICES={visible}")
    return {"CUDA_VISIBLE_DEVICES": ",".join(str(gpu) if visible is None else visible.split(",")[gpu] for gpu in gpus)}
