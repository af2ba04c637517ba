"""The worker's side of one reward process: sending it calls, timing them, and replacing it when it hangs or dies."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from infra.errors import InputError, RunError
from infra.messages.large_values import LargeValues
from infra.streams.shares import EntryWork
from reward_workers.functions.spec import RewardInfo, RewardSpec
from reward_workers.hosting.connections import ExecutorConnection
from reward_workers.results import RewardResult

_LOAD_SECONDS = 3600.0  # A reward may download a model while it loads.
_ASYNC_GRACE_SECONDS = 1.0
_FROZEN_WORKER_SECONDS = 1.0
_MIN_READ_DELAY = 0.002
_MAX_READ_DELAY = 0.03


@dataclass(slots=True)
class RewardRequest:
    """A request for one reward's results on one sample or, if the reward scores groups, on one group."""

    inputs: Sequence[bytes]
    """The packed `RewardInput` of each sample."""
    on_results: Callable[[Sequence[RewardResult]], None]
    may_share_call: bool = True
    """Whether a function that takes many samples may get this request in one call with other requests."""
    retry_set: object = None
    """Set if the request was running when its process was lost. Each retry set gets a process to itself."""
    large_values: Sequence[LargeValues] = ()
    """The large values that the inputs refer to. A process gets each of them once, however many inputs do."""
    work: EntryWork = field(default_factory=EntryWork)
    """The work on the entry that the samples are from."""


RewardCall = list[RewardRequest]
"""The requests that one call of the reward's function answers."""


class ProcessListener(Protocol):
    """The object to which a `RewardProcess` reports. `RewardRunner` implements and documents these members."""

    title: str

    @property
    def busy_seconds(self) -> float: ...
    def on_answer(self, call: RewardCall, seconds: float, cpu_seconds: float, results: list[RewardResult]) -> None: ...
    def on_process_lost(
        self, running: list[RewardCall], queued: list[RewardCall], failure: RewardResult, timed_out: bool
    ) -> None: ...
    def requeue(self, requests: Sequence[RewardRequest]) -> None: ...
    def on_outage(self, outage: str) -> None: ...
    def dispatch(self) -> None: ...


class RewardProcess:
    """The supervisor of one process that runs a reward. It starts a new process when the current one hangs or dies."""

    info: RewardInfo
    """Available after `start`."""

    def __init__(
        self,
        listener: ProcessListener,
        spec: RewardSpec,
        connect: Callable[[], Awaitable[ExecutorConnection]],
        *,
        has_time_limit: bool,
    ) -> None:
        self.unanswered: dict[int, RewardCall] = {}
        """The calls that have been sent and not yet answered, by number, oldest first."""
        self._listener = listener
        self._spec = spec
        self._connect = connect
        self._has_time_limit = has_time_limit
        self._call_numbers = itertools.count()
        self._connection: ExecutorConnection | None = None
        self._reading: asyncio.Timeout | None = None
        """Set while `serve` reads answers. When it expires, the process counts as hung."""
        self._deadline: float | None = None
        self._alarm: asyncio.TimerHandle | None = None
        self._large_digests: set[str] = set()
        """The large values that the process has."""
        self._on_device = False
        self._moved = asyncio.Event()

    @property
    def accepts_calls(self) -> bool:
        """Whether the process is being served, and is not reserved for a retry set."""
        is_reserved = bool(self.unanswered) and next(iter(self.unanswered.values()))[0].retry_set is not None
        return self._reading is not None and not self._reading.expired() and not is_reserved

    async def start(self) -> None:
        """Start a process, and have it load the reward and place its model. Raises InputError if that fails."""
        self._connection = connection = await self._connect()
        self._large_digests = set()
        try:
            async with asyncio.timeout(_LOAD_SECONDS):
                self.info = RewardInfo(**await self._ask(connection, ["load", asdict(self._spec)], "loaded"))
                is_on_device = None
                while is_on_device != self._on_device:  # `move` may be called again in the meantime.
                    is_on_device = self._on_device
                    await self._ask(connection, ["move", is_on_device], "moved")
        except TimeoutError:
            raise InputError(f"{self._listener.title}: it did not load within {_LOAD_SECONDS:g} s") from None
        self._moved.set()

    async def move(self, on_device: bool) -> None:
        """Move the reward's model onto its device or off it. Call this before `start`, or while `serve` is idle."""
        self._on_device = on_device
        if self._connection:
            self._moved.clear()
            if self._reading is not None:
                self._connection.send(["move", on_device])
            await self._moved.wait()

    async def close(self) -> None:
        if self._connection:
            await self._connection.close()

    def send(self, calls: Sequence[RewardCall]) -> None:
        assert self._connection is not None
        was_idle = not self.unanswered
        numbered_inputs = []
        for call in calls:
            number = next(self._call_numbers)
            self.unanswered[number] = call
            share = call[0].work.share if self.info.is_async else b""
            numbered_inputs.append((number, [packed for request in call for packed in request.inputs], share))
        if any(values.digest not in self._large_digests for values in _large_values_of(calls)):
            needed = {values.digest: values.packed for values in _large_values_of(self.unanswered.values())}
            self._connection.send(["large", needed | dict.fromkeys(needed.keys() & self._large_digests)])
            self._large_digests = set(needed)
        self._connection.send(["calls", [time.monotonic(), numbered_inputs]])
        if was_idle:
            self._restart_clock()

    def cancel_withdrawn(self) -> None:
        """Cancel the async calls whose results nobody needs. A sync call cannot be interrupted."""
        if self.info.is_async and self._connection and self._reading is not None:
            numbers = [n for n, call in self.unanswered.items() if all(request.work.is_withdrawn for request in call)]
            if numbers:
                self._connection.send(["cancel", numbers])

    async def serve(self) -> None:
        """Pass answers on to the listener, and replace the process whenever it is lost. Runs until it is cancelled."""
        while connection := self._connection:
            timed_out = await self._read_until_lost(connection)
            ending = await connection.close()
            if timed_out:
                failure = RewardResult.timed_out(self._spec.call_timeout)
            else:
                failure = RewardResult(error=f"its process {ending}")
            calls = list(self.unanswered.values())
            self.unanswered = {}
            running = len(calls) if self.info.is_async else 1
            self._listener.on_process_lost(calls[:running], calls[running:], failure, timed_out)
            code_digest = self.info.code_digest
            await self.start()
            if self.info.code_digest != code_digest:
                raise RunError(
                    f"{self._listener.title}: its code has changed since the worker started, or its model has. "
                    "Start it again"
                )

    async def _read_until_lost(self, connection: ExecutorConnection) -> bool:
        """Handle the process's messages until it hangs, which returns True, or dies, which returns False."""
        try:
            async with asyncio.timeout(None) as self._reading:
                if not self._moved.is_set():
                    connection.send(["move", self._on_device])
                self._listener.dispatch()
                while messages := await connection.receive(self._read_delay()):
                    self._handle(messages)
        except TimeoutError:
            return True
        finally:
            self._reading = self._deadline = None
        return False

    def _read_delay(self) -> float:
        """Return how long to let answers accumulate before reading them.

        Waking the worker for each answer would take CPU time from a process that has a queue to work through.
        """
        queued_seconds = self._listener.busy_seconds * (len(self.unanswered) - 1)
        delay = min(queued_seconds / 3, _MAX_READ_DELAY, self._spec.timeout / 4)
        return delay if delay > _MIN_READ_DELAY else 0

    def _handle(self, messages: list[Any]) -> None:
        declined: list[RewardRequest] = []
        for kind, *content in messages:
            if kind == "results":
                number, seconds, cpu_seconds, results = content
                if call := self.unanswered.pop(number, None):
                    self._listener.on_answer(call, seconds, cpu_seconds, [RewardResult(*result) for result in results])
            elif kind == "declined":
                declined += (request for number in content[0] for request in self.unanswered.pop(number, ()))
            elif kind == "moved":
                self._moved.set()
            elif kind == "fatal":
                raise RunError(f"{self._listener.title}: {content[0]}")
            elif kind == "waiting" and content[0]:  # A wait for a rate limit names no outage.
                self._listener.on_outage(content[0])
        self._restart_clock()
        self._listener.requeue(declined)

    def _restart_clock(self) -> None:
        """Give the process the full time limit for its next message.

        A sync reward starts a call when it has answered the previous call, so time in its queue does not count.
        """
        loop = asyncio.get_running_loop()
        limit = self._spec.call_timeout
        if self.info.is_async:  # The executor reports the time-outs itself, unless its event loop is blocked.
            limit += _ASYNC_GRACE_SECONDS + limit / 4
        self._deadline = loop.time() + limit if self.unanswered and self._has_time_limit else None
        if self._reading and self._reading.when() is not None and not self._reading.expired():
            self._reading.reschedule(None)  # An answer has come at the last moment.
        if self._deadline and not self._alarm:
            self._alarm = loop.call_at(self._deadline, self._on_alarm)

    def _on_alarm(self) -> None:
        """End the reading if the deadline has passed. If the deadline has moved since, set the alarm again."""
        self._alarm = None
        if self._deadline is None or self._reading is None:
            return
        loop = asyncio.get_running_loop()
        lateness = loop.time() - self._deadline
        if lateness < 0:
            self._alarm = loop.call_at(self._deadline, self._on_alarm)
        elif lateness > _FROZEN_WORKER_SECONDS:  # The worker itself was frozen, which is no fault of the call.
            self._restart_clock()
        else:
            self._reading.reschedule(self._deadline)

    async def _ask(self, connection: ExecutorConnection, message: list[Any], answer_kind: str) -> Any:
        """Send a message during start-up, and return the content of its answer."""
        connection.send(message)
        while replies := await connection.receive():
            for kind, *content in replies:
                if kind == "fatal":
                    raise InputError(f"{self._listener.title}: {content[0]}")
                if kind == answer_kind:
                    return content[0] if content else None
        raise InputError(f"{self._listener.title}: while it loaded, its process {await connection.close()}")


def _large_values_of(calls: Iterable[RewardCall]) -> Iterator[LargeValues]:
    return (values for call in calls for request in call for values in request.large_values)
