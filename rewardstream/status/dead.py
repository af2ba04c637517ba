"""`rewardstream dead`: lists and retries the entries that no worker could finish."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from infra.errors import InputError
from infra.messages.codec import BadEntry, Fields, decode, salvage_meta
from infra.messages.types import Trajectory
from infra.settings.config import Config
from infra.streams.broker import Broker, as_dict
from infra.streams.large_store import field_of
from rewardstream.launcher.console import show
from rewardstream.launcher.redis_server import connected_to_run

_ENTRIES_PER_READ = 100
_LISTED_FIELDS = {"reason": b"dead_reason", "stream": b"dead_stream", "group": b"dead_group", "sample": b"id"}


async def with_run_broker(config: Config, action: Callable[[Broker], Awaitable[None]]) -> None:
    """Connect to the run's Redis, and call `action` with the broker."""
    async with connected_to_run(config, show) as broker:
        await action(broker)


async def list_dead(broker: Broker) -> None:
    """Print one JSON line for each dead entry."""
    count = 0
    async for entry_id, fields in _entries(broker):
        line = {"id": entry_id.decode()} | {key: _text(fields.get(name)) for key, name in _LISTED_FIELDS.items()}
        print(json.dumps(line | {"response": _response(fields)}))
        count += 1
    show(f"{count} dead entries.")


async def retry_dead(broker: Broker, ids: Sequence[str]) -> None:
    """Put the dead entries with these ids back on the streams that they came from. Without ids, put back all."""
    wanted = {entry_id.encode() for entry_id in ids}
    if unknown := wanted - {entry_id async for entry_id, _ in _entries(broker)}:
        raise InputError(f"there is no dead entry {min(unknown).decode()}. `rewardstream dead list` shows the ids")
    moved = kept = 0
    async for entry_id, fields in _entries(broker):
        if wanted and entry_id not in wanted:
            continue
        stream = _text(fields.get(b"dead_stream")) or ""
        original = [item for pair in fields.items() if not pair[0].startswith(b"dead_") for item in pair]
        if original and broker.keys.is_ours(stream) and await _has_its_large_values(broker, fields):
            moved += await broker.script("move", [broker.keys.dead, stream], [entry_id, *original])
        else:
            kept += 1
    note = f" {kept} stay, because their content or the large values of their finished group are gone." if kept else ""
    show(f"{moved} entries are back on their streams.{note}")


async def _entries(broker: Broker) -> AsyncIterator[tuple[bytes, Fields]]:
    """Yield the entries that are dead now. An entry that is retried and dies again is not yielded a second time."""
    start = b"-"
    for last, _ in await broker.call("XREVRANGE", broker.keys.dead, "+", "-", "COUNT", 1):
        while page := await broker.call("XRANGE", broker.keys.dead, start, last, "COUNT", _ENTRIES_PER_READ):
            for entry_id, flat in page:
                yield entry_id, as_dict(flat)
            start = b"(" + page[-1][0]


async def _has_its_large_values(broker: Broker, fields: Fields) -> bool:
    """Return False for an entry whose large values were deleted when the trainer had used its group."""
    meta = salvage_meta(fields)
    return not (meta and meta.large) or bool(await broker.call("HEXISTS", broker.keys.large_values, field_of(meta)))


def _text(value: bytes | None) -> str | None:
    return None if value is None else value.decode(errors="replace")


def _response(fields: Fields) -> str | None:
    """Return the response in a dead entry, if the entry is a readable trajectory."""
    try:
        return decode(Trajectory, fields).sample.response
    except BadEntry:
        return None
