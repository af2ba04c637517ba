"""Waiting for a rate limit or an outage. A reward or a loop is not to blame for such time, so no time-out counts it."""

import asyncio
import time
from collections.abc import Callable
from contextvars import ContextVar

current_share: ContextVar[bytes] = ContextVar("current_share", default=b"")
"""The share (a team, a client or the run) that the current task works for. Shares take turns at a rate limit."""

_REPORT_SECONDS = 0.1


class WaitTracker:
    """A record of whether a reward or an agent is waiting for a rate limit or an outage.

    Code that has to wait calls `pause`. Code that enforces a time-out reads `active`, and stops its clock meanwhile.
    """

    def __init__(self, report: Callable[[str | None], None] = lambda outage: None) -> None:
        """While anything waits, `report` is called about ten times a second, with the reason if it is an outage."""
        self._report = report
        self._last_report = -float("inf")

    @classmethod
    def for_outages(cls, report: Callable[[str], None]) -> "WaitTracker":
        """Return an instance that reports outages only, and not waits for a rate limit."""
        return cls(lambda outage: report(outage) if outage else None)

    @property
    def active(self) -> bool:
        """Whether anything is waiting now."""
        return time.monotonic() - self._last_report < 3 * _REPORT_SECONDS

    async def pause(self, seconds: float, outage: str | None = None) -> None:
        """Sleep, and count as waiting meanwhile. `outage` is the reason, unless the wait is for a rate limit."""
        end = time.monotonic() + seconds
        while (now := time.monotonic()) < end:
            if now - self._last_report >= _REPORT_SECONDS:
                self._last_report = now
                self._report(outage)
            await asyncio.sleep(min(_REPORT_SECONDS, end - now))

    async def report_outage_after(self, seconds: float, outage: str) -> None:
        """Report an outage from `seconds` on, until cancelled. Race this against a call that is normally quick."""
        await asyncio.sleep(seconds)
        await self.pause(float("inf"), outage)
