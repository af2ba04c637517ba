"""Heartbeats: the report that each worker writes to Redis once a second, and that `rewardstream status` reads."""

import asyncio
import contextlib
import json
import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

from pydantic import TypeAdapter, ValidationError

from infra.streams.broker import Broker, as_dict
from infra.streams.meter import WorkTotals

PRODUCING, GENERATING, SCORING, TRAINING = "producing", "generating", "scoring", "training"

_BEAT_SECONDS = 1.0
_RATE_BEATS = 60
# Capacity and latency are measured over the shortest recent span that has this much work, and at most so many beats.
_RECENT_BUSY_SECONDS = 20.0
_RECENT_ENTRIES = 8
_MAX_RECENT_BEATS = 3600


@dataclass(frozen=True, kw_only=True)
class WorkerReport:
    """The content of a heartbeat: who a worker is, and how fast it works."""

    name: str
    stage: str
    """PRODUCING, GENERATING, SCORING or TRAINING."""
    pool: str = ""
    fingerprint: str = ""
    """For a reward worker, the fingerprint of its pool's rewards."""
    ranks: int = 1
    samples: int = 0
    failed: int = 0
    rate: float = 0.0
    """Samples per second, over the last minute."""
    capacity: float | None = None
    """Samples per second of recent busy time, which is the time in which the worker had any work."""
    full_share: float = 0.0
    """The share of the busy time in which the worker could take no more. If it is low, more workers would not help."""
    latency: float | None = None
    """The mean seconds from taking an entry to finishing it, recently."""
    sampling_share: float | None = None
    """For an agent worker, the share of its rollouts' time that goes to the sampler, and not to tools or agents."""
    straggler_share: float = 0.0
    """For the trainer, the share of its recent time in which it has waited for a few slow samples."""
    overdue_share: float = 0.0
    """The part of `straggler_share` in which enough groups were scored, but an older group had to go first."""


_REPORT = TypeAdapter(WorkerReport)


async def send_heartbeats(
    broker: Broker, identity: WorkerReport, totals: Callable[[], WorkTotals] = WorkTotals
) -> None:
    """Send a heartbeat every second until cancelled. Each is `identity`, with rates computed from `totals()`."""
    last_minute = deque([(time.monotonic(), totals())], _RATE_BEATS)
    recent_changes = deque([totals()], _MAX_RECENT_BEATS)
    lifetime_ms = int(1000 * max(broker.lease / 2, 5 * _BEAT_SECONDS))
    try:
        while True:
            now = totals()
            if now != recent_changes[-1]:
                recent_changes.append(now)
            while len(recent_changes) > 1 and _has_enough_work(_since(recent_changes[1], now)):
                recent_changes.popleft()
            recent = _since(recent_changes[0], now)
            began, before = last_minute[0]
            report = replace(
                identity,
                samples=now.samples,
                failed=now.failed,
                rate=(now.samples - before.samples) / max(time.monotonic() - began, _BEAT_SECONDS),
                capacity=recent.samples / recent.busy if recent.samples and recent.busy else None,
                full_share=min(1.0, recent.full / recent.busy) if recent.busy else 0.0,
                latency=recent.held / recent.entries if recent.entries else None,
                sampling_share=min(1.0, recent.sampling / recent.rollouts) if recent.rollouts else None,
                straggler_share=recent.for_stragglers / (recent.busy + recent.waiting or 1),
                overdue_share=recent.for_overdue / (recent.busy + recent.waiting or 1),
            )
            last_minute.append((time.monotonic(), now))
            args = [identity.name, json.dumps(asdict(report)), lifetime_ms]
            await broker.script("heartbeat", [broker.keys.workers, broker.keys.clock], args)
            await asyncio.sleep(_BEAT_SECONDS)
    finally:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(broker.call("HDEL", broker.keys.workers, identity.name), 0.5)


async def live_workers(broker: Broker) -> list[WorkerReport]:
    """Return the reports that have not expired on Redis's clock. Unreadable reports are left out."""
    now_ms = await broker.now()
    reports = []
    for value in as_dict(await broker.call("HGETALL", broker.keys.workers)).values():
        expiry, _, report = value.partition(b" ")
        with contextlib.suppress(ValidationError, ValueError):
            if int(expiry) >= now_ms:
                reports.append(_REPORT.validate_json(report))
    return sorted(reports, key=lambda report: report.name)


def _since(before: WorkTotals, now: WorkTotals) -> WorkTotals:
    return WorkTotals._make(after - earlier for earlier, after in zip(before, now, strict=True))


def _has_enough_work(span: WorkTotals) -> bool:
    return span.busy >= _RECENT_BUSY_SECONDS and span.entries >= _RECENT_ENTRIES
