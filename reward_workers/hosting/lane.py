"""One host of a reward, and the calls that it has been sent. It is replaced when it hangs or dies."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Protocol

from infra.errors import InputError, RunError
from reward_workers.hosting.channels import Channel
from reward_workers.hosting.loading import Spec
from reward_workers.results import Result

_ASYNC_GRACE_SECONDS = 1.0  # an async host reports its own time-outs, unless its event loop is blocked
_FROZEN_SECONDS, _LONGEST_REST = 1.0, 0.03
_LOAD_SECONDS = 3600.0  # it may be downloading a model


@dataclass(slots=True)
class Call:
    """Samples that must be scored together, which is one sample unless the reward scores groups."""

    items: Sequence[bytes]
    done: Callable[[Sequence[Result]], None]
    may_share: bool = True
    """Whether a reward that takes many samples may get it along with other calls."""
    cohort: object = None
    """Set if it was running when a host was lost. Calls of one cohort now have a host to themselves."""


Job = list[Call]
"""What the reward's function gets at once."""


@dataclass(frozen=True)
class Facts:
    takes_many: bool
    scope: str
    wants_tokens: bool
    is_async: bool
    digest: str


class Owner(Protocol):
    title: str

    @property
    def busy_seconds(self) -> float: ...
    def answered(self, job: Job, seconds: float, cpu_seconds: float, results: list[Result]) -> None: ...
    def lost(self, running: list[Job], queued: list[Job], failure: Result, certain: bool) -> None: ...
    def waiting(self, outage: str) -> None: ...
    def feed(self) -> None: ...


class Lane:
    facts: Facts

    def __init__(self, owner: Owner, spec: Spec, connect: Callable[[], Awaitable[Channel]], timed: bool) -> None:
        self._owner, self._spec, self._connect, self._timed = owner, spec, connect, timed
        self.sent: dict[int, Job] = {}
        self._numbers = itertools.count()
        self._channel: Channel | None = None
        self._silence: asyncio.Timeout | None = None
        self._deadline: float | None = None
        self._alarm: asyncio.TimerHandle | None = None
        self._on_device = False
        self._moved = asyncio.Event()

    @property
    def is_open(self) -> bool:
        """Whether it can take a job now."""
        reserved = bool(self.sent) and next(iter(self.sent.values()))[0].cohort is not None
        return self._silence is not None and not self._silence.expired() and not reserved

    async def start(self) -> None:
        """Raises InputError if the reward cannot be loaded."""
        self._channel = channel = await self._connect()
        try:
            async with asyncio.timeout(_LOAD_SECONDS):
                self.facts = Facts(**await self._ask(channel, ["load", asdict(self._spec)], "loaded"))
                while True:
                    await self._ask(channel, ["move", wanted := self._on_device], "moved")
                    if wanted == self._on_device:
                        break
        except TimeoutError:
            raise InputError(f"{self._owner.title}: it did not load within {_LOAD_SECONDS:g} s") from None
        self._moved.set()

    async def move(self, on_device: bool) -> None:
        """Call this before `start`, or while `serve` runs and no call does."""
        self._on_device = on_device
        if self._channel:
            self._moved.clear()
            if self._silence is not None:
                self._channel.send(["move", on_device])
            await self._moved.wait()

    async def close(self) -> None:
        if self._channel:
            await self._channel.close()

    def send(self, jobs: Sequence[Job]) -> None:
        assert self._channel is not None
        was_idle, numbered = not self.sent, {next(self._numbers): job for job in jobs}
        self.sent |= numbered
        self._channel.send(
            ["calls", [(n, [item for call in job for item in call.items]) for n, job in numbered.items()]]
        )
        if was_idle:
            self._restart_clock()

    async def serve(self) -> None:
        while channel := self._channel:
            timed_out = False
            try:
                async with asyncio.timeout(None) as self._silence:
                    if not self._moved.is_set():
                        channel.send(["move", self._on_device])
                    self._owner.feed()
                    while messages := await channel.receive(self._rest()):
                        self._take(messages)
            except TimeoutError:
                timed_out = True
            finally:
                self._silence = self._deadline = None
            ending = await channel.close()
            jobs, self.sent = list(self.sent.values()), {}
            running = len(jobs) if self.facts.is_async else 1
            failure = Result.timed_out(self._spec.call_timeout) if timed_out else Result(error=f"its process {ending}")
            # A first crash is never certain: it may have come from outside, or from what earlier calls left behind.
            self._owner.lost(jobs[:running], jobs[running:], failure, certain=timed_out)
            digest = self.facts.digest
            await self.start()
            if self.facts.digest != digest:
                raise RunError(f"{self._owner.title}: its code has changed since the worker started. Start it again")

    def _rest(self) -> float:
        """Waking the worker for each result would take CPU time from a host that has a queue to work through."""
        rest = min(self._owner.busy_seconds * (len(self.sent) - 1) / 3, _LONGEST_REST, self._spec.timeout / 4)
        return rest if rest > 0.002 else 0

    def _take(self, messages: list[Any]) -> None:
        for kind, *content in messages:
            if kind == "results":
                number, seconds, cpu_seconds, results = content
                if job := self.sent.pop(number, None):
                    self._owner.answered(job, seconds, cpu_seconds, [Result(*result) for result in results])
            elif kind == "moved":
                self._moved.set()
            elif kind == "fatal":
                raise RunError(f"{self._owner.title}: {content[0]}")
            elif content[0]:
                self._owner.waiting(content[0])
        self._restart_clock()
        self._owner.feed()

    def _restart_clock(self) -> None:
        """A sync host starts a call when it answers the one before, so no wait in a queue counts as time."""
        loop = asyncio.get_running_loop()
        limit = self._spec.call_timeout + (_ASYNC_GRACE_SECONDS + self._spec.call_timeout / 4) * self.facts.is_async
        self._deadline = loop.time() + limit if self.sent and self._timed else None
        if self._silence and self._silence.when() is not None and not self._silence.expired():
            self._silence.reschedule(None)  # an answer has come at the last moment
        if self._deadline and not self._alarm:
            self._alarm = loop.call_at(self._deadline, self._on_alarm)

    def _on_alarm(self) -> None:
        """An alarm that is far too late shows that the worker was frozen, which is no fault of the call."""
        loop, self._alarm = asyncio.get_running_loop(), None
        if self._deadline is None or self._silence is None:
            return
        if (late := loop.time() - self._deadline) < 0:
            self._alarm = loop.call_at(self._deadline, self._on_alarm)
        elif late > _FROZEN_SECONDS:
            self._restart_clock()
        else:
            self._silence.reschedule(self._deadline)

    async def _ask(self, channel: Channel, message: list[Any], answer: str) -> Any:
        channel.send(message)
        while replies := await channel.receive():
            for kind, *content in replies:
                if kind == "fatal":
                    raise InputError(f"{self._owner.title}: {content[0]}")
                if kind == answer:
                    return next(iter(content), None)
        raise InputError(f"{self._owner.title}: while it loaded, its process {await channel.close()}")
