"""Finds out whether Redis refuses writes for lack of memory or of disk, and how much of either the run needs.

A full Redis takes no heartbeat and no notice, so no worker can report this. It is read from the server's `INFO`.
"""

import asyncio
import contextlib
import math
import re
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from redis.exceptions import ResponseError

from infra.errors import InputError
from infra.output import OutputFolder
from infra.settings.config import Config
from infra.streams.broker import Broker, as_dict

_MIB = 2**20
_RETRY_SECONDS = 1.25  # A worker sends a refused call again every second.
_LARGEST_CALL_BYTES = 64 * _MIB
_HEADROOM = 1.25
_BUFFER_BYTES = 8 * _MIB  # Redis counts the calls that it is receiving, and its replies, against maxmemory.
_BYTES_PER_SAMPLED_TOKEN = 16  # Its text, its id and its log-probability.
_BYTES_PER_ENTRY = 512
# Redis rewrites its append-only file when that has doubled and has 64 MiB, and keeps the old file meanwhile.
_DISK_PER_MEMORY, _LEAST_DISK_BYTES = 3, 64 * _MIB
_WATCH_SECONDS, _REMINDER_SECONDS = 2.0, 60.0


@dataclass(frozen=True)
class Shortage:
    """The reason why Redis refuses writes."""

    of: Literal["memory", "disk"]
    needed_bytes: int
    """An estimate of the `maxmemory`, or of the disk space for Redis, with which the run would go on."""
    text: str


async def find_shortage(config: Config, broker: Broker) -> Shortage | None:
    """Return what Redis lacks, or None if it accepts writes or does not answer `INFO`."""
    info = await _info(broker)
    has_failed_to_save = info.get("rdb_last_bgsave_status") == "err"
    if "err" in (info.get("aof_last_write_status"), info.get("aof_last_bio_fsync_status")) or (
        has_failed_to_save and await _keeps_refusing(broker, info, "MISCONF")
    ):
        return _lack_of_disk(config, broker, await _estimate(config, broker, info))
    limit = int(info.get("maxmemory", 0))
    # A large call is refused while small ones still fit, so the memory in use does not tell by itself.
    if limit and _used(info) + _LARGEST_CALL_BYTES > limit and await _keeps_refusing(broker, info, "OOM"):
        return _lack_of_memory(broker, limit, await _estimate(config, broker, info))
    return None


async def announce_shortages(config: Config, broker: Broker, show: Callable[[str], None]) -> None:
    """Say when Redis refuses writes, and say it again every minute while that lasts. This never returns."""
    next_reminder = 0.0
    while True:
        await asyncio.sleep(_WATCH_SECONDS)
        if time.monotonic() >= next_reminder and (shortage := await find_shortage(config, broker)):
            show(f"Work is paused: {shortage.text}.")
            next_reminder = time.monotonic() + _REMINDER_SECONDS


@dataclass(frozen=True)
class _Estimate:
    """The memory that Redis needs for a run, and a clause that says what for."""

    bytes: int
    reason: str


def _lack_of_memory(broker: Broker, limit: int, estimate: _Estimate) -> Shortage:
    needed = _round_up(max(estimate.bytes, 1.5 * limit))
    text = (
        f"Redis at {broker.address} is full, and refuses writes. Its maxmemory is {_size(limit)}, and the run needs "
        f"about {_size(needed)}{estimate.reason}. "
        f"After `CONFIG SET maxmemory {needed // _MIB}mb`, work goes on by itself"
    )
    return Shortage("memory", needed, text)


def _lack_of_disk(config: Config, broker: Broker, estimate: _Estimate) -> Shortage:
    needed = _round_up(_LEAST_DISK_BYTES + _DISK_PER_MEMORY * estimate.bytes)
    if config.redis.url:
        cause = f"Redis at {broker.address} cannot write to its disk, which is most likely full, and refuses writes"
    else:
        folder = OutputFolder(config.output).redis
        free = shutil.disk_usage(folder).free
        state = "is full" if free < needed else "does not take its writes"
        cause = f"the disk of the embedded Redis {state}: {folder} has {_size(free)} free"
    text = (
        f"{cause}. Redis needs about {_size(needed)} there{estimate.reason}. Once it has that, work goes on by itself"
    )
    return Shortage("disk", needed, text)


async def _estimate(config: Config, broker: Broker, info: dict[str, str]) -> _Estimate:
    """Scale the entries that Redis has up to all the groups that the trainer admits at one time."""
    used, keys = _used(info), broker.keys
    if config.settings.trainer is None:
        return _Estimate(int(_HEADROOM * used) + _BUFFER_BYTES, "")
    held = 0

    async def mean_bytes(key: str, length_command: str = "XLEN") -> float:
        nonlocal held
        with contextlib.suppress(ResponseError, InputError):  # A managed Redis may not allow MEMORY.
            if count := await broker.call(length_command, key):
                held += (size := await broker.call("MEMORY", "USAGE", key, "SAMPLES", 0) or 0)
                return float(size / count)
        return 0.0

    prompt = await mean_bytes(keys.prompts)
    row = prompt + await mean_bytes(keys.large_values, "HLEN")
    # A sample has its row, and the prompt once more as ids. The first rollouts to end are the short ones.
    longest = 2 * prompt + _BYTES_PER_ENTRY + _BYTES_PER_SAMPLED_TOKEN * config.rollout.max_new_tokens
    trajectory = max(await mean_bytes(keys.trajectories), longest)
    score = max(await mean_bytes(keys.scores), _BYTES_PER_ENTRY)
    gathering = [pool for pool in config.pools if await broker.call("EXISTS", keys.groups(pool.name))]
    sample = trajectory * (1 + len(gathering)) + score * len(config.pools)

    trainer = config.trainer
    groups = min(trainer.steps_ahead + 1, trainer.steps) * trainer.groups_per_step
    group = row + config.rollout.group_size * sample
    evaluated = await _evaluation_size(broker)
    work = groups * group + evaluated * (row + trainer.eval_samples * sample)
    reason = f", since {groups} groups of about {_size(group)} each are in flight at a time"
    reason += f", and {evaluated} more in an evaluation" if evaluated else ""
    return _Estimate(int(_HEADROOM * max(used, used - held + work)) + _BUFFER_BYTES, reason)


async def _evaluation_size(broker: Broker) -> int:
    """Return the number of groups in the evaluation whose prompts are being sent, or 0."""
    newest = await broker.call("XREVRANGE", broker.keys.prompts, "+", "-", "COUNT", 1)
    total = as_dict(newest[0][1]).get(b"total", b"") if newest else b""
    return int(total) if total.isdigit() else 0


async def _keeps_refusing(broker: Broker, info: dict[str, str], error: str) -> bool:
    """Return whether the server's count of an error is still rising."""
    if (count := info.get(name := f"errorstat_{error}")) is None:
        return False
    await asyncio.sleep(_RETRY_SECONDS)
    return (await _info(broker)).get(name) != count


async def _info(broker: Broker) -> dict[str, str]:
    try:
        text = await broker.call("INFO", "memory", "persistence", "errorstats")
    except (ResponseError, InputError):  # An ACL may forbid INFO, and fakeredis lacks it.
        return {}
    return dict(re.findall(r"(?m)^(\w+):(\S*)", text.decode(errors="replace")))


def _used(info: dict[str, str]) -> int:
    return int(info.get("used_memory", 0)) - int(info.get("mem_not_counted_for_evict", 0))


def _round_up(size: float) -> int:
    """Return a size in whole MiB, of which only the first two digits are not 0."""
    mebibytes = math.ceil(size / _MIB)
    unit: int = 10 ** max(0, len(str(mebibytes)) - 2)
    return math.ceil(mebibytes / unit) * unit * _MIB


def _size(size: float) -> str:
    unit, name = next(((unit, name) for unit, name in ((2**30, "GiB"), (_MIB, "MiB")) if size >= unit), (2**10, "KiB"))
    return f"{size / unit:.{0 if size >= 10 * unit else 1}f} {name}"
