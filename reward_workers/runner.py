"""Running one reward in a child process, which is replaced when it hangs or dies."""

import asyncio
import contextlib
import itertools
import socket
import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from infra.errors import InputError
from infra.messages.values import pack, unpacker
from infra.processes import describe_exit, kill_group, python_module, spawn
from infra.settings.schema import RewardSettings
from reward_workers.results import Result

MAX_IN_FLIGHT = 256
_WORK_AHEAD_SECONDS = 0.1  # enough to hide the round trips to Redis, too little to keep work from other workers
_ASYNC_GRACE_SECONDS = 1.0  # an async child reports its own time-outs, unless its event loop is blocked
_LOAD_SECONDS = 600.0


@dataclass(slots=True)
class Call:
    sample: bytes
    done: Callable[[Result], None]
    suspect: bool = False
    """It was running when a child was lost. It runs alone now, and that attempt counts."""


class Runner:
    def __init__(self, name: str, settings: RewardSettings, search: Sequence[str]) -> None:
        self.name, self.settings, self._search = name, settings, search
        self.digest = ""
        self._is_async = False
        self._seconds_per_call = _WORK_AHEAD_SECONDS
        self._waiting: deque[Call] = deque()
        self._sent: dict[int, Call] = {}
        self._numbers = itertools.count()
        self._child: _Child | None = None
        self._silence: asyncio.Timeout | None = None

    @property
    def capacity(self) -> int:
        """How many samples are worth holding for this reward."""
        if self._is_async:
            return MAX_IN_FLIGHT
        return max(1, int(_WORK_AHEAD_SECONDS / max(self._seconds_per_call, _WORK_AHEAD_SECONDS / MAX_IN_FLIGHT)))

    async def start(self) -> None:
        """Raises InputError if the reward cannot be loaded."""
        self._child = child = await _Child.start()
        settings = self.settings
        child.send(
            {"use": settings.use, "kwargs": settings.kwargs, "timeout": settings.timeout, "search": self._search}
        )
        try:
            async with asyncio.timeout(_LOAD_SECONDS):
                replies = await child.receive()
            loaded: dict[str, Any] = (
                replies[0] if replies else {"error": f"while it loaded, its process {await child.close()}"}
            )
        except TimeoutError:
            loaded = {"error": f"it did not load within {_LOAD_SECONDS:g} s"}
        if "error" in loaded:
            raise InputError(f"reward {self.name!r}: {loaded['error']}")
        self._is_async, self.digest = loaded["is_async"], loaded["digest"]

    async def close(self) -> None:
        if self._child:
            await self._child.close()

    def submit(self, calls: Sequence[Call]) -> None:
        self._waiting.extend(calls)
        self._feed()

    async def serve(self) -> None:
        while self._child:
            child, timed_out = self._child, False
            try:
                async with asyncio.timeout(None) as self._silence:
                    self._feed()
                    while answers := await child.receive():
                        self._take(answers)
            except TimeoutError:
                timed_out = True
            finally:
                self._silence = None
            ending = await child.close()
            self._blame(
                f"timed out after {self.settings.timeout:g} s" if timed_out else f"its process {ending}", timed_out
            )
            await self.start()

    def _feed(self) -> None:
        if self._child is None or self._silence is None or self._silence.expired():
            return
        was_idle, calls = not self._sent, []
        while self._waiting and not (self._sent and (self._waiting[0].suspect or self._oldest().suspect)):
            number = next(self._numbers)
            self._sent[number] = self._waiting.popleft()
            calls.append((number, self._sent[number].sample))
        if calls:
            self._child.send(calls)
            if was_idle:
                self._restart_clock()

    def _take(self, answers: list[Any]) -> None:
        for number, seconds, result in answers:
            if call := self._sent.pop(number, None):
                self._seconds_per_call += (seconds - self._seconds_per_call) / 4
                call.done(Result(*result))
        self._restart_clock()
        self._feed()

    def _restart_clock(self) -> None:
        """A sync child starts a call when it answers the one before, so no wait in a queue counts as time."""
        assert self._silence is not None
        limit = self.settings.timeout + (_ASYNC_GRACE_SECONDS + self.settings.timeout / 4) * self._is_async
        self._silence.reschedule(asyncio.get_running_loop().time() + limit if self._sent else None)

    def _blame(self, cause: str, timed_out: bool) -> None:
        """Fail the call that is certainly at fault, if there is one, and queue the others again.

        A first crash is never certain: it may have come from outside, or from what an earlier call left behind.
        """
        calls = list(self._sent.values())
        self._sent.clear()
        running = calls if self._is_async else calls[:1]
        if len(running) == 1 and (timed_out or running[0].suspect):
            calls.pop(0).done(Result(error=cause))
        else:
            for call in running:
                call.suspect = True
        self._waiting.extendleft(reversed(calls))

    def _oldest(self) -> Call:
        return next(iter(self._sent.values()))


class _Child:
    def __init__(
        self, process: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process, self._reader, self._writer = process, reader, writer
        self._messages = unpacker()
        # Processes that it forked would keep the socket open after its death.
        self._exit = asyncio.create_task(process.wait())
        self._exit.add_done_callback(lambda _: kill_group(process))

    @classmethod
    async def start(cls) -> "_Child":
        ours, theirs = socket.socketpair()
        with theirs:
            command = [*python_module("reward_workers.child"), str(theirs.fileno())]
            # What a reward prints goes to standard error, since standard output is for results.
            process = await spawn(command, pass_fds=[theirs.fileno()], stdout=sys.__stderr__)
        return cls(process, *await asyncio.open_connection(sock=ours))

    def send(self, message: Any) -> None:
        self._writer.write(pack(message))

    async def receive(self) -> list[Any]:
        """The next messages, or none when the child has gone."""
        with contextlib.suppress(ConnectionError):
            while data := await self._reader.read(2**20):
                self._messages.feed(data)
                if messages := list(self._messages):
                    return messages
        return []

    async def close(self) -> str:
        """Kill it if it lives, and say how it ended."""
        if not self._exit.done():
            kill_group(self._process)
        self._writer.close()
        return describe_exit(await asyncio.shield(self._exit))
