"""The operations of one member of a Redis consumer group. `consume.py` has the loop that drives them."""

import asyncio
import contextlib
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from redis.exceptions import ResponseError

from infra.messages.codec import Fields
from infra.processes import worker_name
from infra.settings.pools import Pool
from infra.streams.broker import Broker, as_dict, as_script_args, entries_of
from infra.streams.keys import AGENTS, CLIENT_TTL_MS, SHADOW, pool_group
from infra.streams.meter import WorkMeter

log = logging.getLogger(__name__)

SHARED_DELIVERIES = 2
"""How many times an entry is delivered in a batch with others. When a worker dies, the entry is seldom the cause.

From then on the entry runs alone, in a worker that holds nothing else, so that a further death can be blamed on it.
"""
MAX_ATTEMPTS = 3
"""How many times an entry may run alone and kill its worker before it goes to `dead`."""

_FINISHES_PER_CALL = 512
_LINGER_SECONDS = 0.025
_CLOSE_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class Entry:
    """A stream entry that a consumer has taken."""

    id: bytes
    fields: Fields
    deliveries: int = 1
    """How many times the entry has been delivered, this time included."""
    published: frozenset[int] = frozenset()
    """The indexes (`OutputEntry.part`) of the entry's results that earlier consumers have already published."""


def claimed_entry(entry_id: bytes, flat: Sequence[bytes], deliveries: int, parts: bytes) -> Entry:
    """Return an entry that a script has claimed. `parts` has a "1" for each part that is already published."""
    return Entry(entry_id, as_dict(flat), deliveries, frozenset(i for i, bit in enumerate(parts) if bit == ord("1")))


class GroupMember(NamedTuple):
    """The place of an output in a combined entry, which is published once all its members have arrived.

    Reward workers use this to gather the samples of a group, which may reach different workers. The combined entry's
    field `members` is the last field of each member, concatenated in order.
    """

    group_id: str
    position: int
    size: int


class OutputEntry(NamedTuple):
    """An entry to publish as a result of a consumed entry."""

    stream: str
    fields: Fields
    part: int = -1
    """The index of this result if the consumed entry has several, or else -1. A prompt has a part for each sample.

    Each part is published only once, however often the consumed entry is delivered.
    """
    member: GroupMember | None = None
    """If given, the output is not published by itself, but as a member of a combined entry."""


_Finish = tuple[bytes, int, Sequence[OutputEntry]]
"""A queued call of `Consumer.finish`: the entry's id, its number of parts, and the outputs."""


class Consumer:
    """One member of a consumer group. It takes entries, renews their leases, and finishes each at most once.

    A consumer that is `sole` is the only member of its group, as the trainer is. It takes over all pending entries at
    once, and never blames an entry for a death.
    """

    def __init__(self, broker: Broker, stream: str, group: str, *, sole: bool = False) -> None:
        self.broker, self.stream, self.group, self.sole = broker, stream, group, sole
        self.name = worker_name()
        self.meter = WorkMeter()
        self.held = self.meter.held.keys()
        """The ids of the entries that this consumer has taken and not finished."""
        # Renewals and searches for expired entries come a sixth of a lease apart. An entry expires after two thirds.
        # So three renewals in a row may be late, and a dead worker's entries still move on within one lease.
        self.interval = min(broker.lease / 6, 1.0) if sole else broker.lease / 6
        self._expiry_ms = 0 if sole else int(broker.lease * 1000 * 2 / 3)
        self._outbox: list[_Finish] = []
        self._parts_sent: dict[bytes, set[int]] = {}
        self._outbox_filled = asyncio.Event()
        self._flushed = asyncio.Event()

    async def read(self, count: int, seconds: float) -> list[Entry]:
        """Take up to `count` new entries, waiting up to `seconds` for the first."""
        command = ("XREADGROUP", "GROUP", self.group, self.name, "COUNT", count, "BLOCK", self.broker.block(seconds))
        reply = await self._ensuring_group(self.broker.call(*command, "STREAMS", self.stream, ">"))
        return self._hold([Entry(*entry) for entry in entries_of(reply)])

    async def reclaim(self, count: int) -> tuple[list[Entry], bool]:
        """Take over up to `count` expired entries. Also returns whether an entry that must run alone still waits.

        An entry that must run alone is returned by itself, and only to a consumer that holds nothing.
        """
        keys = [self.stream, self.broker.keys.parts(self.stream), self.broker.keys.dead]
        shared_deliveries = -1 if self.sole else SHARED_DELIVERIES
        forget_after_ms = 2 * self.broker.lease_ms
        is_shadow = self.group.startswith(SHADOW)
        args = [self.group, self.name, self._expiry_ms, count, shared_deliveries, forget_after_ms, int(is_shadow)]
        reply = await self._ensuring_group(self.broker.script("reclaim", keys, [*args, *self.held]))
        claimed, deleted, solo_entry_waits = reply or ([], [], 0)
        for entry_id in deleted:
            log.warning("entry %s of %s was deleted before it was finished", entry_id.decode(), self.stream)
        return self._hold([claimed_entry(*each) for each in claimed]), bool(solo_entry_waits)

    def finish(self, entry_id: bytes, outputs: Sequence[OutputEntry] = (), parts: int = 0) -> None:
        """Publish `outputs` and acknowledge the entry, atomically, unless any consumer has already finished it.

        If the entry has several results, call this for each with their total number as `parts`. The entry is then
        acknowledged with the last part. This method only queues the work: `keep_publishing` sends it in batches.
        """
        self._outbox.append((entry_id, parts, outputs))
        if len(self._outbox) == 1 or self._is_outbox_large():
            self._outbox_filled.set()

    async def pending(self) -> set[bytes]:
        """Return the ids of the entries that any member of the group has taken and not finished."""
        reply = await self._ensuring_group(self.broker.call("XPENDING", self.stream, self.group, "-", "+", 2**31))
        return {entry_id for entry_id, *_ in reply or ()}

    def forget(self) -> None:
        """Forget the entries that this consumer holds, so that `reclaim` delivers the pending ones again."""
        self.meter.held.clear()

    def let_go(self, ids: Collection[bytes]) -> None:
        """Stop holding these entries. An entry that is still pending then expires, and is delivered again."""
        if self._parts_sent:
            for entry_id in ids:
                self._parts_sent.pop(entry_id, None)
        self.meter.let_go(ids)
        self._flushed.set()

    async def wait_for_fewer(self) -> None:
        """Wait until the next call of `let_go`, after which fewer entries may be held."""
        self._flushed.clear()
        await self._flushed.wait()

    async def keep_publishing(self) -> None:
        """Send the queued finishes to Redis until cancelled.

        A call to Redis has a high fixed cost. So right after one call, a small batch waits a moment for more finishes.
        """
        loop = asyncio.get_running_loop()
        linger_until = 0.0
        while True:
            await self._outbox_filled.wait()
            self._outbox_filled.clear()
            if loop.time() < linger_until and self._outbox and not self._is_outbox_large():
                timer = loop.call_at(linger_until, self._outbox_filled.set)
                await self._outbox_filled.wait()
                timer.cancel()
            linger_until = loop.time() + _LINGER_SECONDS
            await self._flush()

    async def keep_renewing(self) -> None:
        """Renew the leases of the held entries until cancelled."""
        while True:
            await asyncio.sleep(self.interval)
            if self.held and not self.sole:
                args = [self.group, self.name, *self.held]
                await self._ensuring_group(self.broker.script("renew", [self.stream], args))

    async def close(self) -> None:
        """Publish the queued finishes and hand back the other entries. If Redis is down, their leases just expire."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self._flush()
                args = [self.group, self.name, self.broker.lease_ms]
                await self._ensuring_group(self.broker.script("release", [self.stream], args))

    def _is_outbox_large(self) -> bool:
        """Whether there are finishes for a quarter of the held entries, which is enough to send without lingering."""
        return 4 * len(self._outbox) >= len(self.held)

    def _hold(self, entries: list[Entry]) -> list[Entry]:
        self.meter.take(entry.id for entry in entries)
        self._parts_sent |= {entry.id: set(entry.published) for entry in entries if entry.published}
        return entries

    async def _flush(self) -> None:
        while batch := self._outbox[:_FINISHES_PER_CALL]:
            settled = await self._ensuring_group(self.broker.script("finish", *self._finish_arguments(batch)))
            del self._outbox[: len(batch)]
            done = [entry_id for entry_id, *_ in batch] if settled is None else settled
            # If Redis has lost an earlier part, the entry is still pending after its last part.
            # The consumer lets go of the entry all the same, so that it expires and is delivered again.
            for entry_id, parts, outputs in batch:
                if parts:
                    sent = self._parts_sent.setdefault(entry_id, set())
                    sent.update(output.part for output in outputs)
                    if len(sent) >= parts or entry_id not in self.held:
                        done.append(entry_id)
            self.let_go(done)

    def _finish_arguments(self, batch: list[_Finish]) -> tuple[list[str], list[Any]]:
        """Return the KEYS and ARGV for `finish.lua`."""
        keys = self.broker.keys
        key_numbers = {self.stream: 1, keys.parts(self.stream): 2}
        args: list[Any] = [self.group, keys.reply(""), CLIENT_TTL_MS]
        for entry_id, parts, outputs in batch:
            args += (entry_id, parts, len(outputs))
            for stream, fields, part, member in outputs:
                args += (part, key_numbers.setdefault(stream, len(key_numbers) + 1))
                args += (key_numbers.setdefault(keys.parts(stream), len(key_numbers) + 1), *member) if member else (0,)
                args += as_script_args(fields)
        return list(key_numbers), args

    async def _ensuring_group(self, call: Any) -> Any:
        """Return the reply to `call`. If the consumer group is missing, create it and return None."""
        try:
            return await call
        except ResponseError as error:
            if not any(sign in str(error) for sign in ("NOGROUP", "UNBLOCKED", "no such key")):
                raise
        log.warning("group %s of %s is gone, and is created again", self.group, self.stream)
        await self.broker.create_groups([(self.stream, self.group)])
        return None


async def release_all(broker: Broker, pools: Sequence[Pool]) -> None:
    """Hand back the entries of all workers. Call this only when all workers are known to be dead.

    New workers then need not wait for the leases to expire, and no entry is blamed for the deaths.
    """
    gathered = [(broker.keys.groups(pool.name), pool_group(pool)) for pool in pools]
    for stream, group in [(broker.keys.prompts, AGENTS), *broker.keys.scoring_groups(pools), *gathered]:
        with contextlib.suppress(ResponseError):  # there is no such group
            for consumer in await broker.call("XINFO", "CONSUMERS", stream, group):
                await broker.script("release", [stream], [group, as_dict(consumer)[b"name"], broker.lease_ms])
