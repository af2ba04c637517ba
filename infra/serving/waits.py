"""Waiting for a quota or an outage. Such time is not the waiter's fault, so it does not count towards a time-out."""

import asyncio
import time
from collections.abc import Callable

_BEAT_SECONDS = 0.1


class Waits:
    def __init__(self, report: Callable[[str | None], None] = lambda outage: None) -> None:
        """While anything waits, `report` is called about ten times a second, with the reason if it is an outage."""
        self._report = report
        self._last_beat = -float("inf")

    @classmethod
    def for_outages(cls, report: Callable[[str], None]) -> "Waits":
        return cls(lambda outage: report(outage) if outage else None)

    @property
    def active(self) -> bool:
        return time.monotonic() - self._last_beat < 3 * _BEAT_SECONDS

    async def pause(self, seconds: float, outage: str | None = None) -> None:
        end = time.monotonic() + seconds
        while (now := time.monotonic()) < end:
            if now - self._last_beat >= _BEAT_SECONDS:
                self._last_beat = now
                self._report(outage)
            await asyncio.sleep(min(_BEAT_SECONDS, end - now))

    async def forever(self, after: float, outage: str) -> None:
        """To race against a call that waits out outages by itself, and is quick otherwise."""
        await asyncio.sleep(after)
        await self.pause(float("inf"), outage)
