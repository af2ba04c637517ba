"""The consumer of a reward worker, which takes entries from all shares in turn, and drops cancelled entries.

docs/protocol.md describes the queues in Redis, and `shares.py` decides whose turn it is.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from itertools import chain
from typing import Any

from infra.messages.codec import Fields
from infra.streams.broker import Broker, ScriptName, as_dict
from infra.streams.consumer import Consumer, Entry, claimed_entry
from infra.streams.keys import SHADOW
from infra.streams.shares import EntryWork, ShareLedger

_LONGEST_READ_SECONDS = 1.0  # A blocking read does not see the entries that another worker puts into a queue.
_PAUSE_SECONDS = 0.05
_YOUNG_SECONDS = 0.2  # Most entries are finished by this age, so that only the others are checked for cancellation.


class FairConsumer(Consumer):
    """A member of a pool's consumer group that divides its time evenly between the shares that have entries waiting."""

    def __init__(self, broker: Broker, stream: str, group: str) -> None:
        super().__init__(broker, stream, group)
        self.work: dict[bytes, EntryWork] = {}
        """The work on each held entry, by the entry's id, in the order of taking."""
        self.gathers = False
        """Whether the entries that belong to a group are gathered, and scored from another stream."""
        self.restriction: Callable[[], Awaitable[Callable[[bytes], bool] | None]] | None = None
        """Called before each read. It may return a test that a share must pass for its entries to be taken."""
        self._ledger = ShareLedger()

    async def read(self, count: int, seconds: float) -> list[Entry]:
        """Take up to `count` entries of the shares whose turn it is, waiting up to `seconds` for the first."""
        if self.group.startswith(SHADOW):  # A shadow pool scores only the run's samples.
            return await super().read(count, seconds)
        is_allowed = await self.restriction() if self.restriction else None
        queues = await self.queues(0 if is_allowed else count)
        if is_allowed:
            queues = {share: length for share, length in queues.items() if is_allowed(share)}
        if chosen := self._ledger.divide(queues, count):
            return await self.take(chosen.items())
        if is_allowed:
            await asyncio.sleep(_PAUSE_SECONDS)
            return []
        return await super().read(count, min(seconds, _LONGEST_READ_SECONDS))

    async def queues(self, room: int = 0) -> dict[bytes, int]:
        """Sort the unread entries into their shares' queues, and return the length of each queue that is not empty.

        If the caller gives its `room`, entries whose order does not matter stay unread.
        """
        keys = self.broker.keys
        names = [keys.submitted, keys.queued(self.stream, self.group)]
        while reply := await self._run("sort", names, [room, int(self.stream == keys.trajectories)]):
            has_more, lengths = reply
            if not has_more:
                return as_dict(lengths)
        return {}

    async def take(self, counts: Iterable[tuple[bytes, int]]) -> list[Entry]:
        """Take entries from the shares' queues, given as (share, the most entries)."""
        taken = await self._run("take", [self.broker.keys.dead], chain.from_iterable(counts))
        entries = self._hold([claimed_entry(entry_id, flat, 1, parts) for entry_id, flat, parts in taken or ()])
        for entry in entries:
            work = self.work[entry.id]
            work.charged = self._ledger.charge(work.share)
        return entries

    def work_on(self, entry: Entry) -> EntryWork:
        return self.work.get(entry.id) or EntryWork(entry.fields)

    def waiting_since(self, seconds: float) -> list[bytes]:
        """Return the ids of the entries that were taken at least `seconds` ago and are not withdrawn, oldest first."""
        limit = time.monotonic() - seconds
        return [each for each, taken in self.meter.held.items() if taken <= limit and not self.work[each].is_withdrawn]

    async def withdraw_cancelled(self, older_than: float = _YOUNG_SECONDS) -> None:
        """Acknowledge the held entries that their clients have cancelled, and mark their work as withdrawn."""
        if ids := [each for each in self.waiting_since(older_than) if self._can_be_cancelled(self.work[each].fields)]:
            for entry_id in await self._run("withdraw", [], ["cancelled", *self._origins(ids)]) or ():
                if work := self.work.get(entry_id):
                    work.is_withdrawn = True

    async def return_to_queues(self, ids: Collection[bytes]) -> None:
        """Withdraw the work on held entries, and put the entries back into their queues, for any worker to take."""
        origins = self._origins(ids)
        for entry_id in ids:
            self.work[entry_id].is_withdrawn = True
        self.let_go(ids)
        await self._run("withdraw", [], ["return", *origins])

    def let_go(self, ids: Collection[bytes]) -> None:
        for entry_id in ids:
            if (work := self.work.pop(entry_id, None)) and work.charged:
                self._ledger.settle(work.share, work.charged, None if work.is_withdrawn else work.seconds)
        super().let_go(ids)

    def _hold(self, entries: list[Entry]) -> list[Entry]:
        has_queues = not self.group.startswith(SHADOW)
        self.work.update((entry.id, EntryWork(entry.fields, has_queues and entry.deliveries == 1)) for entry in entries)
        return super()._hold(entries)

    def _can_be_cancelled(self, fields: Fields) -> bool:
        return b"reply" in fields and not (self.gathers and b"size" in fields)

    def _origins(self, ids: Iterable[bytes]) -> list[bytes]:
        """Return the arguments with which `withdraw.lua` tells whose the entries are."""
        origins: list[bytes] = []
        for entry_id in ids:
            fields = self.work[entry_id].fields
            origins += (entry_id, fields.get(b"reply", b""), fields.get(b"round", b"0"), fields.get(b"group", b""))
        return origins

    async def _run(self, script: ScriptName, more_keys: Sequence[str], more_args: Iterable[Any]) -> Any:
        """Run a script that starts with the keys and arguments of `shared/queues.lua`."""
        broker, keys = self.broker, self.broker.keys
        names = [self.stream, keys.parts(self.stream), *more_keys]
        args = [self.group, self.name, broker.lease_ms, keys.client(""), int(self.gathers), *more_args]
        return await self._ensuring_group(broker.script(script, names, args))
