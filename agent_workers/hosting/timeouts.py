"""Time-outs for agent loops that share one event loop.

A time-out counts only the agent loop's own time. It does not count waits for generation, a queue or an outage, or the
time for which another agent loop blocks. Code that blocks cannot be cancelled, so SIGALRM raises an exception in it.
"""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from infra.serving.waits import WaitTracker

LONGEST_BLOCK = 10.0
_TICK_SECONDS = 0.1
_MAX_THREADS = 10_000


class EventLoopBlocked(BaseException):
    """The error that interrupts an agent loop which blocks the event loop. `except Exception` does not catch it."""


@dataclass(eq=False)
class _LoopTimer:
    """The time that one run of an agent loop has used, in seconds."""

    limit: float
    waits: WaitTracker
    outcome: asyncio.Future[Any]
    """The loop's return value or exception, or the TimeoutError."""
    spent: float = 0.0
    blocking: float = 0.0
    """How long the loop has blocked the event loop since the watchdog's last tick."""
    pauses: int = 0
    """How many `timeout_paused` blocks are open."""


_CURRENT_TIMER: ContextVar[_LoopTimer | None] = ContextVar("timer", default=None)


@contextlib.contextmanager
def timeout_paused() -> Iterator[None]:
    """Pause the calling agent loop's time-out. Raises CancelledError in a task that has outlived its agent loop."""
    if (timer := _CURRENT_TIMER.get()) is None:
        yield
        return
    if timer.outcome.done():
        raise asyncio.CancelledError
    timer.pauses += 1
    try:
        yield
    finally:
        timer.pauses -= 1


async def wait_for_outage(seconds: float, outage: str) -> None:
    """Sleep with the calling agent loop's time-out paused, and have the worker report the outage."""
    with timeout_paused():
        await (timer.waits if (timer := _CURRENT_TIMER.get()) else WaitTracker()).pause(seconds, outage)


class _UnboundedExecutor(ThreadPoolExecutor):
    """The executor for `asyncio.to_thread`, which has very many threads, and does not wait for them at the end.

    Calls that hang would fill up the default executor, and keep the worker from ending.
    """

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait=False, cancel_futures=True)


def _new_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    """Create a task. In an agent loop's tasks, `sys.exit` becomes an error, since it would end the event loop."""

    async def contained() -> Any:
        try:
            return await coroutine
        except (SystemExit, KeyboardInterrupt) as error:
            raise RuntimeError(f"a task raised {error!r}") from error

    task = asyncio.Task(contained() if _CURRENT_TIMER.get() else coroutine, loop=loop, **options)
    task.add_done_callback(lambda _: coroutine.close())  # The task may be cancelled before it has begun.
    return task


class LoopWatchdog:
    """A runner of agent loops that ends each loop at its time-out, even if the loop blocks."""

    def __init__(self) -> None:
        self._timers: set[_LoopTimer] = set()

    async def run(self, call: Callable[[], Awaitable[Any]], seconds: float, waits: WaitTracker) -> Any:
        """Return what the call returns or raises, or a TimeoutError. A call that ignores cancellation is abandoned."""
        timer = _LoopTimer(seconds, waits, asyncio.get_running_loop().create_future())

        async def attempt() -> None:
            _CURRENT_TIMER.set(timer)
            try:
                outcome = await call()
            except EventLoopBlocked as error:
                outcome = _without_handler_frame(error)
            except BaseException as error:  # This includes sys.exit.
                outcome = error
            if not timer.outcome.done():
                timer.outcome.set_result(outcome)

        task = asyncio.create_task(attempt())
        self._timers.add(timer)
        try:
            return await timer.outcome
        finally:
            self._timers.discard(timer)
            task.cancel()

    async def serve(self) -> None:
        """Advance the timers until cancelled. This must run on the main thread, which gets the signals."""
        asyncio.get_running_loop().set_default_executor(_UnboundedExecutor(_MAX_THREADS))
        asyncio.get_running_loop().set_task_factory(_new_task)
        previous_handler = signal.signal(signal.SIGALRM, _on_alarm)
        previous_alarm = signal.getitimer(signal.ITIMER_REAL)
        try:
            while True:
                # Each tick postpones the alarm, so it goes off only while the event loop is blocked.
                signal.setitimer(signal.ITIMER_REAL, 5 * _TICK_SECONDS, _TICK_SECONDS)
                await asyncio.sleep(_TICK_SECONDS)
                for timer in self._timers:
                    timer.spent += timer.blocking + (0 if timer.pauses or timer.waits.active else _TICK_SECONDS)
                    timer.blocking = 0.0
                    if timer.spent > timer.limit and not timer.outcome.done():
                        timer.outcome.set_result(TimeoutError(f"it timed out after {timer.limit:g} s"))
        finally:
            signal.setitimer(signal.ITIMER_REAL, *previous_alarm)
            signal.signal(signal.SIGALRM, previous_handler)


def _on_alarm(*_: object) -> None:
    """Charge one tick to the agent loop that blocks. A signal handler sees the context of the task it interrupts."""
    if timer := _CURRENT_TIMER.get():
        timer.blocking += _TICK_SECONDS
        if timer.blocking > (limit := min(timer.limit, LONGEST_BLOCK)):
            raise EventLoopBlocked(f"it held up all other loops for {limit:g} s. Move slow work to asyncio.to_thread")


def _without_handler_frame(error: EventLoopBlocked) -> EventLoopBlocked:
    """Leave the signal's handler out of the traceback."""
    frame = error.__traceback__
    while frame and frame.tb_next:
        frame, before = frame.tb_next, frame
        if frame.tb_frame.f_code is _on_alarm.__code__:
            before.tb_next = None
    return error
