"""Running coroutines beside each other, and beside a model."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_MODEL_THREAD = ThreadPoolExecutor(1, thread_name_prefix="model")


class Stop(asyncio.Event):
    """Set by any signal to stop. `urgent` is set too, unless it was SIGTERM, which allows time to save."""

    def __init__(self) -> None:
        super().__init__()
        self.urgent = asyncio.Event()

    def on_signal(self, number: int) -> None:
        self.set()
        if number != signal.SIGTERM:
            self.urgent.set()


async def race(*awaitables: Awaitable[Any]) -> None:
    """Run all until one ends, then cancel the others and wait for them. Raises what the first to end raised."""
    await _run_until(asyncio.FIRST_COMPLETED, awaitables)


async def together(*awaitables: Awaitable[Any]) -> None:
    """Run all to their ends. If one raises, cancel the others and wait for them first."""
    await _run_until(asyncio.FIRST_EXCEPTION, awaitables)


async def all_of(awaitables: Iterable[Awaitable[Any]]) -> None:
    """Run all to their ends whatever happens, and then raise the error of the first in the list that has one."""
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


async def compute(function: Callable[..., T], *args: Any) -> T:
    """Run slow, blocking work on the process's one model thread, so that leases are renewed meanwhile."""
    return await asyncio.get_running_loop().run_in_executor(_MODEL_THREAD, function, *args)
