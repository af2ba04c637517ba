"""One run as the dashboard follows it: its status, its metrics and its index."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from infra.errors import ReportedError
from rewardstream.dashboard.index.indexer import Indexer
from rewardstream.dashboard.index.snapshot import IndexSnapshot
from rewardstream.dashboard.sources import RunSource
from rewardstream.dashboard.stored.metrics import MetricsTail
from rewardstream.dashboard.views.contents import count_failures
from rewardstream.dashboard.views.settings import read_record
from rewardstream.status.report import status_of, status_without_stages
from rewardstream.status.status_file import read_status_file
from trainer.reporting.resolved_config import read_resolved_config
from trainer.reporting.stop_notice import read_stop_notice

T = TypeVar("T")

_FRESH_SECONDS = 1.0
_PATIENCE_SECONDS = 0.5
_STOPPED_BY_FAILURES = "Too many samples have failed. The trainer's log has the cause."


class _Refresher(Generic[T]):
    """Slow work whose result requests share. It runs only while somebody asks, and never twice at once."""

    def __init__(self, work: Callable[[], Awaitable[T]]) -> None:
        self._work = work
        self._task: asyncio.Future[T] | None = None
        self._finished: asyncio.Future[T] | None = None
        self._finished_at = 0.0

    async def result(self, patience: float | None) -> T | None:
        """Return a fresh result, or after `patience` seconds the last one, or None. The work goes on in any case."""
        if self._task is None or (self._task.done() and time.monotonic() - self._finished_at > _FRESH_SECONDS):
            self._task = asyncio.ensure_future(self._work())
            self._task.add_done_callback(self._note)
        await asyncio.wait([self._task], timeout=patience)
        return self._finished.result() if self._finished else None

    def _note(self, task: asyncio.Future[T]) -> None:
        self._finished, self._finished_at = task, time.monotonic()


class WatchedRun:
    """A run on the dashboard. A Redis that hangs, or a long wait for the index, does not hold up its page."""

    def __init__(self, source: RunSource, indexer: Indexer) -> None:
        self.name, self.output, self._config = source
        self.metrics = MetricsTail(self.output)
        self._indexer = indexer
        self._indexing = _Refresher(lambda: asyncio.to_thread(indexer.update))
        self._status = _Refresher(self._read_status)

    async def index(self, *, complete: bool = False) -> IndexSnapshot:
        """Return the index as far as it has been built, or wait until it is `complete`."""
        await self._indexing.result(None if complete else _PATIENCE_SECONDS)
        return self._indexer.snapshot

    def close(self) -> None:
        self._indexer.close()

    async def status(self, patience: float | None = None) -> dict[str, Any]:
        """Return what `status --json` prints. If Redis takes more than `patience` seconds, return the last status."""
        status = await self._status.result(patience)
        return status or status_without_stages(self.name, "waiting for an answer from Redis")

    async def _read_status(self) -> dict[str, Any]:
        """Ask the Redis that the config names. Without a config, read the copy that the trainer keeps in the folder."""
        if self._config is None:
            return await asyncio.to_thread(lambda: read_status_file(self.output) or self._status_at_rest())
        try:
            status = await status_of(self._config)
        except ReportedError as error:
            return status_without_stages(self.name, str(error))
        if status["phase"] == "stopped":  # The run may be on another machine, with a Redis of its own.
            return await asyncio.to_thread(read_status_file, self.output) or status
        return status

    async def summary(self) -> dict[str, Any]:
        """Return what the page asks for every few seconds. A part that cannot be read is reported under `problems`."""
        summary: dict[str, Any] = {"name": self.name, "problems": []}
        parts = (self._status_part(), self._index_part(), asyncio.to_thread(self._metrics_part))
        for part in await asyncio.gather(*parts, asyncio.to_thread(self._stop_part), return_exceptions=True):
            if isinstance(part, ReportedError | OSError | ValueError):
                summary["problems"].append(str(part))
            elif isinstance(part, BaseException):
                raise part
            else:
                summary |= part
        return summary

    def stopped_batch(self) -> str | None:
        """Return the name of the batch whose failures have stopped the run, if there is one."""
        notice = read_stop_notice(self.output)
        return notice.get("batch") if notice else None

    async def _status_part(self) -> dict[str, Any]:
        return {"status": await self.status(_PATIENCE_SECONDS)}

    async def _index_part(self) -> dict[str, Any]:
        await self.index()
        progress, index = self._indexer.progress, self._indexer.snapshot
        counts = await asyncio.to_thread(index.remembered, count_failures)
        return {"index": {"version": index.version, "progress": progress, **counts}}

    def _metrics_part(self) -> dict[str, Any]:
        position = self.metrics.catch_up()
        return {"metrics": {"file": position.file, "size": position.offset, "step": position.latest.get("step")}}

    def _stop_part(self) -> dict[str, Any]:
        if notice := read_stop_notice(self.output):
            return {"stop": notice["reason"]}
        was_stopped = read_record(self.output).get("rescore") and not self.output.resolved_config.exists()
        return {"stop": _STOPPED_BY_FAILURES if was_stopped else None}  # Release 0.1 wrote no notice.

    def _status_at_rest(self) -> dict[str, Any]:
        step = self.metrics.catch_up().latest.get("step")
        steps = read_resolved_config(self.output).get("trainer", {}).get("steps")
        is_done = step is not None and read_record(self.output).get("finished") == step >= (steps or 0)
        verdict = f"the run is done, at step {step}" if is_done else "the run is not under way"
        place = {"step": step, "steps": steps, "phase": "done" if is_done else "stopped"}
        return status_without_stages(self.name, verdict) | place
