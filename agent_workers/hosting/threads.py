"""Running a user's blocking code, such as a tool or an environment, without blocking the event loop."""

import asyncio
import contextlib
import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Self


class CallThread:
    """A new thread that runs calls one after another, and ends with the `with` block.

    A shared pool would fill up with calls that hang, and some objects, such as SQLite's, work on only one thread.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run_calls, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._calls.put(None)

    async def call(self, function: Callable[[], Any]) -> Any:
        """Return the function's result. When the caller is cancelled, the function's Python code is interrupted."""
        outcome: Future[Any] = Future()
        outcome.set_running_or_notify_cancel()
        self._calls.put((function, outcome))
        try:
            return await asyncio.wrap_future(outcome)
        finally:
            if not outcome.done():
                thread_id = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(SystemExit))

    def _run_calls(self) -> None:
        with contextlib.suppress(SystemExit):  # The interruption may arrive just before or after its call.
            while queued := self._calls.get():
                function, outcome = queued
                try:
                    outcome.set_result(function())
                except BaseException as error:
                    is_plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
                    outcome.set_exception(error if is_plain else RuntimeError(f"it raised {error!r}"))
