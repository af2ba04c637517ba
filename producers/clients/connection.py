"""Carries a client's samples to Redis, and their scores back.

A client holds a lease in Redis, and reward workers score its samples only while that lease lasts. So the samples of a
client that is closed or killed are cancelled. A client that outlives its lease takes a new one, and sends them again.
"""

import asyncio
import contextlib
import itertools
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from infra.messages.codec import BadEntry, Fields, decode
from infra.messages.types import ScoreMessage
from infra.streams.broker import Broker, as_script_args
from infra.streams.keys import CLIENT_TTL_MS
from infra.streams.shares import client_id, share_of
from infra.tasks import race

log = logging.getLogger(__name__)

MAX_BYTES_IN_REDIS = 256 * 2**20
"""The most bytes that all of a run's clients together may have in the stream `trajectories`."""
LEASE_SECONDS = 10.0
"""How long after a client's last sign of life its samples are cancelled."""

_LONGEST_LEASE_SECONDS = 320.0
_ENTRY_OVERHEAD_BYTES = 200  # An estimate of what an entry takes beside its body.
_MIN_CALL_BYTES = 4096  # What a call counts as at least, which bounds the length of the stream `submitted`.
_MAX_CALL_BYTES = 2 * 2**20  # Redis does nothing else during a call, so a call ends with the group that passes this.
_CHECK_SECONDS, _RETRY_SECONDS, _COMPACT_SECONDS = 2.0, 0.1, 1.0
_NO_ROOM, _LEASE_ENDED = -1, -2
_BEFORE_FIRST_REPLY = b"0-1"


@dataclass(slots=True, eq=False)
class SubmittedGroup:
    """The encoded samples of one group. They are sent together, and kept for resending until all have their scores."""

    number: int
    """The group's position among its client's groups. Its entries' field `group` must end in this number."""
    arguments: list[Any] = field(default_factory=list)
    """The entries, as arguments for `submit.lua`."""
    size: int = 0
    """The entries' size in bytes."""
    unfinished: int = 0
    """The number of samples that still wait for a score."""
    call: int = 0
    """The number of the call that delivered the group to Redis, or 0 if none has yet."""

    def add(self, fields: Fields) -> int:
        """Add a sample's entry, and return its size in bytes."""
        size = len(fields[b"body"]) + _ENTRY_OVERHEAD_BYTES
        self.arguments += as_script_args(fields)
        self.size += size
        self.unfinished += 1
        return size


class ClientConnection:
    """A client's reliable link to a run's Redis. It resends what Redis loses, and waits while Redis has no room."""

    def __init__(self, broker: Broker, team: str) -> None:
        self._broker = broker
        self.client = client_id(team, secrets.token_hex(8))
        """The client's id, which names its keys and its team."""
        self.is_held_back = False
        """Whether Redis had no room for the last call."""
        self._replies = broker.keys.reply(self.client)
        self._last_reply = _BEFORE_FIRST_REPLY
        self._in_flight: dict[int, SubmittedGroup] = {}
        self._bytes_in_flight = 0
        self._next_number = 0
        self._outbox: deque[SubmittedGroup] = deque()
        self._outbox_filled = asyncio.Event()
        self._cancelled: list[int] = []
        self._has_cancelled = asyncio.Event()
        self._lease_number, self._lease_seconds = 0, LEASE_SECONDS
        self._next_compaction = 0.0

    def send(self, group: SubmittedGroup) -> None:
        """Queue a group. Groups must come in the order of their numbers."""
        self._in_flight[group.number] = group
        self._bytes_in_flight += group.size
        self._next_number = group.number + 1
        self._outbox.append(group)
        self._outbox_filled.set()

    def finish_one(self, group: SubmittedGroup, *, has_score: bool) -> None:
        """Note that one of a group's samples no longer waits. If it has no score, the group is cancelled."""
        group.unfinished -= 1
        if not group.unfinished and group.number in self._in_flight:
            del self._in_flight[group.number]
            group.arguments = []
            self._bytes_in_flight -= group.size
            if not has_score:
                self._cancelled.append(group.number)
                self._has_cancelled.set()

    async def serve(self, take: Callable[[list[ScoreMessage]], None]) -> None:
        """Work until cancelled, and pass each batch of scores to `take`. A score may be passed more than once."""
        await race(self._keep_sending(), self._keep_receiving(take), self._keep_renewing(), self._keep_cancelling())

    async def close(self) -> None:
        """Delete the client's keys, which cancels its samples. If Redis is down, the keys are left to expire."""
        await race(self._broker.call("DEL", self._replies, self._lease, self._cancellations), asyncio.sleep(0.5))

    @property
    def _lease(self) -> str:
        return self._broker.keys.client(f"{self.client}:{self._lease_number}")

    @property
    def _cancellations(self) -> str:
        return f"{self._lease}:cancelled"

    @property
    def _lease_ms(self) -> int:
        return int(1000 * self._lease_seconds)

    async def _keep_sending(self) -> None:
        await self._outbox_filled.wait()
        while True:
            await self._broker.call("SET", self._lease, 0, "PX", self._lease_ms)
            await self._send_while_the_lease_lasts()
            await self._recover_from_ended_lease()
            await self._broker.call("DEL", self._cancellations)
            self._lease_number += 1

    async def _send_while_the_lease_lasts(self) -> None:
        """Send the queued groups. `submit.lua` explains how numbered calls make this reliable."""
        keys = self._broker.keys
        names = [keys.trajectories, self._replies, self._lease, keys.submitted]
        share = share_of(self.client.encode())
        last = 0
        for number in itertools.count(1):
            groups = await self._next_groups()
            size = sum(group.size for group in groups)
            # The last eighth of the room is kept for clients that have little else in flight.
            is_light = self._bytes_in_flight - size <= _MAX_CALL_BYTES
            limit = MAX_BYTES_IN_REDIS if is_light else MAX_BYTES_IN_REDIS * 7 // 8
            args = [self._last_reply, last, number, self._lease_ms, max(size, _MIN_CALL_BYTES), limit]
            args += (share, self._lease_number, *itertools.chain.from_iterable(group.arguments for group in groups))
            answer = await self._broker.script("submit", names, args)
            self.is_held_back = answer == _NO_ROOM
            if answer == number:
                for group in groups:
                    group.call = number
                last = number
                continue
            self._outbox.extendleft(reversed(groups))
            if answer == _NO_ROOM:
                await self._wait_for_room()
            elif answer == _LEASE_ENDED:
                return
            else:
                self._send_again(after=answer, reason="Redis has lost its last writes")
                last = answer

    async def _next_groups(self) -> list[SubmittedGroup]:
        """Wait for queued groups, and return as many as one call takes.

        While scores are awaited, this returns an empty list every few seconds. The resulting call shows whether Redis
        has lost anything, and whether the lease has ended.
        """
        while not self._outbox:
            self._outbox_filled.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_SECONDS):
                    await self._outbox_filled.wait()
            if self._in_flight:
                break
        groups, size = [], 0
        while self._outbox and size < _MAX_CALL_BYTES:
            if (group := self._outbox.popleft()).unfinished:
                groups.append(group)
                size += group.size
        return groups

    async def _wait_for_room(self) -> None:
        """Make room by deleting finished samples that trimming cannot reach, or else wait a moment."""
        if time.monotonic() >= self._next_compaction:
            keys = self._broker.keys
            if await self._broker.script("compact", [keys.trajectories, keys.submitted], []):
                return
            self._next_compaction = time.monotonic() + _COMPACT_SECONDS
        await asyncio.sleep(_RETRY_SECONDS)

    async def _recover_from_ended_lease(self) -> None:
        """Queue all unscored groups again. An idle client lets its lease end, and has none to queue."""
        if any(group.call for group in self._in_flight.values()):
            await asyncio.sleep(_RETRY_SECONDS)  # The scores that came in time are read first.
            self._send_again(after=0, reason="this client has stalled or was cut off, or Redis has lost its lease")
            # With a longer lease each time, a program that stalls regularly still gets its slowest scores.
            self._lease_seconds = min(2 * self._lease_seconds, _LONGEST_LEASE_SECONDS)
        else:
            self._lease_seconds = LEASE_SECONDS

    def _send_again(self, after: int, reason: str) -> None:
        """Put the groups that calls later than `after` delivered at the front of the outbox."""
        lost = [group for group in self._in_flight.values() if group.call > after]
        if lost:
            log.warning("%s, so %d samples are sent again", reason, sum(group.unfinished for group in lost))
        for group in lost:
            group.call = 0
        self._outbox.extendleft(reversed(lost))

    async def _keep_receiving(self, take: Callable[[list[ScoreMessage]], None]) -> None:
        """After a silence or a broken connection, reading starts over, because a new server's ids may be lower."""
        while True:
            reconnects = self._broker.reconnects
            entries = await self._broker.read_after(self._replies, self._last_reply)
            is_same_server = reconnects == self._broker.reconnects
            self._last_reply = entries[-1][0] if entries and is_same_server else _BEFORE_FIRST_REPLY
            scores = []
            for entry_id, fields in entries:
                try:
                    scores.append(decode(ScoreMessage, fields))
                except BadEntry as error:
                    log.warning("the reply %s is left out: %s", entry_id.decode(), error)
            take(scores)

    async def _keep_renewing(self) -> None:
        """Renew the lease while scores are awaited. This goes on while a full Redis refuses the client's calls."""
        while True:
            await asyncio.sleep(LEASE_SECONDS / 5)
            if self._in_flight:
                await self._broker.call("PEXPIRE", self._lease, self._lease_ms)

    async def _keep_cancelling(self) -> None:
        while True:
            await self._has_cancelled.wait()
            self._has_cancelled.clear()
            oldest = next(iter(self._in_flight), self._next_number)
            numbers, self._cancelled = [number for number in self._cancelled if number > oldest], []
            await self._broker.script("cancel", [self._cancellations], [CLIENT_TTL_MS, oldest, *numbers])
