"""Timing out loops that share an event loop.

A loop is charged only for its own time: not for generation, a queue, an outage, or another loop that blocks. One that
blocks cannot be cancelled, so a timer's signal raises an exception in it.
"""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from infra.serving.waits import Waits

LONGEST_BLOCK = 10.0
_TICK = 0.1
_MOST_THREADS = 10_000


class Blocked(BaseException):
    """`except Exception` does not catch it."""


@dataclass(eq=False)
class _Clock:
    limit: float
    waits: Waits
    outcome: asyncio.Future[Any]
    spent: float = 0.0
    blocking: float = 0.0
    excuses: int = 0


_CLOCK: ContextVar[_Clock | None] = ContextVar("clock", default=None)


@contextlib.contextmanager
def excused() -> Iterator[None]:
    """Stop the calling loop's clock. Raises CancelledError in what is left of a loop that is over."""
    if (clock := _CLOCK.get()) is None:
        yield
        return
    if clock.outcome.done():
        raise asyncio.CancelledError
    clock.excuses += 1
    try:
        yield
    finally:
        clock.excuses -= 1


async def wait_out(seconds: float, outage: str) -> None:
    """Have the calling loop's worker say why it waits."""
    with excused():
        await (clock.waits if (clock := _CLOCK.get()) else Waits()).pause(seconds, outage)


class _Threads(ThreadPoolExecutor):
    """For `asyncio.to_thread`. Calls that hang would fill the usual few, and keep the worker from ending."""

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait=False, cancel_futures=True)


def _new_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    """`sys.exit` in any task would end the event loop."""

    async def contained() -> Any:
        try:
            return await coroutine
        except (SystemExit, KeyboardInterrupt) as error:
            raise RuntimeError(f"a task raised {error!r}") from error

    task = asyncio.Task(contained() if _CLOCK.get() else coroutine, loop=loop, **options)
    task.add_done_callback(lambda _: coroutine.close())  # if it was cancelled before it began
    return task


class Timeouts:
    def __init__(self) -> None:
        self._clocks: set[_Clock] = set()

    async def run(self, call: Callable[[], Awaitable[Any]], seconds: float, waits: Waits) -> Any:
        """Return what the call returns or raises, or a TimeoutError. One that ignores cancellation is left behind."""
        clock = _Clock(seconds, waits, asyncio.get_running_loop().create_future())

        async def attempt() -> None:
            _CLOCK.set(clock)
            try:
                outcome = await call()
            except Blocked as error:
                outcome = _from_where_it_blocked(error)
            except BaseException as error:  # sys.exit too
                outcome = error
            if not clock.outcome.done():
                clock.outcome.set_result(outcome)

        task = asyncio.create_task(attempt())
        self._clocks.add(clock)
        try:
            return await clock.outcome
        finally:
            self._clocks.discard(clock)
            task.cancel()

    async def serve(self) -> None:
        """On the main thread."""
        asyncio.get_running_loop().set_default_executor(_Threads(_MOST_THREADS))
        asyncio.get_running_loop().set_task_factory(_new_task)
        handler, timer = signal.signal(signal.SIGALRM, _on_timer), signal.getitimer(signal.ITIMER_REAL)
        try:
            while True:
                signal.setitimer(signal.ITIMER_REAL, 5 * _TICK, _TICK)  # it goes off only if this is late
                await asyncio.sleep(_TICK)
                for clock in self._clocks:
                    clock.spent += clock.blocking + (0 if clock.excuses or clock.waits.active else _TICK)
                    clock.blocking = 0.0
                    if clock.spent > clock.limit and not clock.outcome.done():
                        clock.outcome.set_result(TimeoutError(f"it timed out after {clock.limit:g} s"))
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler)


def _on_timer(*_: object) -> None:
    """A signal's handler sees the context of the task that it interrupts."""
    if clock := _CLOCK.get():
        clock.blocking += _TICK
        if clock.blocking > (limit := min(clock.limit, LONGEST_BLOCK)):
            raise Blocked(f"it held up all other loops for {limit:g} s. Move slow work to asyncio.to_thread")


def _from_where_it_blocked(error: Blocked) -> Blocked:
    """Leave the signal's handler out of the traceback."""
    frame = error.__traceback__
    while frame and frame.tb_next:
        frame, before = frame.tb_next, frame
        if frame.tb_frame.f_code is _on_timer.__code__:
            before.tb_next = None
    return error
