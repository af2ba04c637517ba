"""The rows' large values in Redis. The hash `large` has them once for each group that is in flight.

The producer adds a group's values in the same call as its prompt, and the trainer deletes them once the group is on
its disk. Redis loses only its latest writes, so it never has an entry of an unfinished group without the values.
"""

import asyncio
from collections import deque
from collections.abc import Iterable
from weakref import WeakValueDictionary

from infra.messages.large_values import LargeValues
from infra.messages.types import SampleMeta
from infra.streams.broker import Broker

GONE = "Redis no longer has the row's large values"

_RECENT_GROUPS = 8


def field_of(meta: SampleMeta) -> str:
    """Return the field of the hash that has a group's values: its kind, step, number and digest."""
    return f"{meta.kind}:{meta.step if meta.kind == 'eval' else 0}:{meta.number}:{meta.large}"


async def stored_groups(broker: Broker) -> dict[bytes, SampleMeta]:
    """Return the fields of the hash, each with as much of its group's metadata as it tells."""
    groups = {}
    for field in await broker.call("HKEYS", broker.keys.large_values):
        match field.split(b":"):
            case [b"train" | b"eval" as kind, step, number, _] if step.isdigit() and number.isdigit():
                is_training = kind == b"train"
                groups[field] = SampleMeta(
                    id="", kind="train" if is_training else "eval", step=int(step), number=int(number)
                )
    return groups


class LargeValueReader:
    """A reader of the hash. All samples of a group get the same object, so a process holds one copy of the values."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._in_use: WeakValueDictionary[str, LargeValues] = WeakValueDictionary()
        self._recent: deque[LargeValues] = deque(maxlen=_RECENT_GROUPS)
        """This keeps values in use between two samples of their group."""
        self._reading = asyncio.Lock()  # One reply at a time, since Redis counts its replies against its memory.

    async def read(self, metas: Iterable[SampleMeta]) -> dict[str, LargeValues]:
        """Return the values that these samples or groups refer to, by their digests. Missing values are left out."""
        found = {}
        for field, digest in {field_of(meta): meta.large for meta in metas if meta.large}.items():
            if values := self._in_use.get(digest) or await self._fetch(field, digest):
                found[digest] = values
        return found

    async def _fetch(self, field: str, digest: str) -> LargeValues | None:
        async with self._reading:
            if known := self._in_use.get(digest):
                return known
            values = LargeValues(await self._broker.call("HGET", self._broker.keys.large_values, field) or b"")
            if values.digest != digest:
                return None
            self._in_use[digest] = values
            self._recent.append(values)
            return values
