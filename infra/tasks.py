"""Runs coroutines concurrently, and blocking work on a thread.

The functions that run several awaitables leave no task running when they return. Unlike `asyncio.TaskGroup`, they raise
the original exception, not an ExceptionGroup.
"""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_MODEL_THREAD = ThreadPoolExecutor(1, thread_name_prefix="model")
BACKGROUND_THREADS = ThreadPoolExecutor(16, thread_name_prefix="background")
"""The threads for slow reading and writing. Unlike asyncio's own threads, they do not hold up the end of a command."""


class StopSignal(asyncio.Event):
    """An event that is set when the process gets a signal to stop.

    SIGTERM leaves time to save a checkpoint. Any other signal also sets the event `urgent`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.urgent = asyncio.Event()

    def on_signal(self, number: int) -> None:
        self.set()
        if number != signal.SIGTERM:
            self.urgent.set()


async def race(*awaitables: Awaitable[Any]) -> None:
    """Run the awaitables until one ends, then cancel the others and wait for them. Raises the first one's error."""
    await _run_until(asyncio.FIRST_COMPLETED, awaitables)


async def gather_or_cancel(*awaitables: Awaitable[Any]) -> None:
    """Run the awaitables to their ends. If one raises, cancel the others, wait for them, and raise its error."""
    await _run_until(asyncio.FIRST_EXCEPTION, awaitables)


async def gather_all(awaitables: Iterable[Awaitable[Any]]) -> None:
    """Run the awaitables to their ends, even if some raise. Then raise the error that comes first in the list."""
    for outcome in await asyncio.gather(*awaitables, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome


async def _run_until(condition: str, awaitables: Iterable[Awaitable[Any]]) -> None:
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(tasks, return_when=condition)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


async def run_blocking(function: Callable[..., T], *args: Any) -> T:
    """Run slow, blocking work on the process's one model thread, so that the event loop goes on renewing leases."""
    return await asyncio.get_running_loop().run_in_executor(_MODEL_THREAD, function, *args)


async def run_in_background(function: Callable[..., T], *args: Any) -> T:
    """Run slow reading or writing on a thread of its own, beside whatever the model thread does."""
    return await asyncio.get_running_loop().run_in_executor(BACKGROUND_THREADS, function, *args)
