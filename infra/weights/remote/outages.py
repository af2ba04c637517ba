"""Calling the weight store from the event loop: checking it at the start, and waiting out its outages."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from infra.tasks import race, run_in_background
from infra.weights.remote.bucket import Bucket, StoreUnavailable

T = TypeVar("T")

SILENT_SECONDS = 15.0
"""A store that has finished no request for this long is reported as not answering."""
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.25, 4.0


async def check_bucket(bucket: Bucket, *, for_writing: bool) -> str | None:
    """Raise InputError for a mistake in `trainer.weights_url`. Return the reason if the store is down, or else None."""
    try:
        await asyncio.wait_for(run_in_background(partial(bucket.check, for_writing=for_writing)), SILENT_SECONDS)
    except TimeoutError:
        return _silence(bucket)
    except StoreUnavailable as error:
        return str(error)
    return None


async def despite_outages(bucket: Bucket, work: Callable[[], T], on_outage: Callable[[str], None]) -> T:
    """Do blocking work on the bucket, as often as it takes. `on_outage` is called with the reason for each wait."""

    async def report_silence() -> None:
        while True:
            await asyncio.sleep(1)
            if bucket.silent_seconds > SILENT_SECONDS:
                on_outage(_silence(bucket))

    delay = _FIRST_RETRY_SECONDS
    while True:
        try:
            await race(attempt := asyncio.ensure_future(run_in_background(work)), report_silence())
            return attempt.result()
        except StoreUnavailable as error:
            on_outage(str(error))
        await asyncio.sleep(delay)
        delay = min(2 * delay, _LONGEST_RETRY_SECONDS)


def _silence(bucket: Bucket) -> str:
    return str(StoreUnavailable(bucket.address, "it does not answer"))
