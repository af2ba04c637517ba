"""Completes the groups of clients that were split between workers of two releases.

Release 0.1 gives a TRL function a client's samples in any batches, and this release gathers their groups first. In a
pool with workers of both, some samples of a group are scored at once, and the others would wait for them for ever.
Such a group is filled up with placeholders, so that the function gets the samples that are left.
"""

import asyncio
import re
from collections import defaultdict
from dataclasses import replace
from itertools import chain

from infra.messages.codec import BadEntry, decode, encode_member
from infra.messages.types import Trajectory
from infra.messages.values import unpack
from infra.streams.broker import Broker

_CHECK_SECONDS = 0.5
_GROUP_OF_THE_RUN = re.compile(rb"(train|eval)-[^@]*")


async def keep_completing_split_groups(broker: Broker, groups_stream: str, group: str) -> None:
    """Publish each group of a client that is still incomplete when the pool has finished all of its entries."""
    while True:
        await asyncio.sleep(_CHECK_SECONDS)
        reconnects = broker.reconnects
        incomplete = await _incomplete_groups(broker, groups_stream)
        if not incomplete:
            continue
        # A client sends a group in one call, so every member of these groups is at or before the newest call's end.
        for newest_call, _ in await broker.call("XREVRANGE", broker.keys.submitted, "+", "-", "COUNT", 1):
            while not await _has_finished(broker, group, newest_call):
                await asyncio.sleep(_CHECK_SECONDS)
            for group_id, positions in (await _incomplete_groups(broker, groups_stream)).items():
                if group_id in incomplete and reconnects == broker.reconnects:  # Or the client may be resending it.
                    await _complete(broker, groups_stream, group_id, positions)


async def _incomplete_groups(broker: Broker, groups_stream: str) -> dict[bytes, list[int]]:
    """Return the positions of the members that have been gathered, for each incomplete group of a client."""
    positions = defaultdict(list)
    for name in await broker.call("HKEYS", broker.keys.parts(groups_stream)):
        group_id, _, position = name.rpartition(b":")
        if group_id and position.isdigit() and not _GROUP_OF_THE_RUN.fullmatch(group_id):
            positions[group_id].append(int(position))
    return positions


async def _has_finished(broker: Broker, group: str, last_id: bytes) -> bool:
    """Return whether a consumer group has finished all entries of `trajectories` up to `last_id`."""
    stream = broker.keys.trajectories
    for info in await broker.groups_of(stream):
        if info[b"name"] == group.encode():
            has_read = _as_numbers(info[b"last-delivered-id"]) >= _as_numbers(last_id)
            return has_read and not await broker.call("XPENDING", stream, group, "-", last_id, 1)
    return False


async def _complete(broker: Broker, groups_stream: str, group_id: bytes, positions: list[int]) -> None:
    parts = broker.keys.parts(groups_stream)
    packed = await broker.call("HMGET", parts, *(b"%s:%d" % (group_id, position) for position in positions))
    if None in packed:  # Another worker has completed the group.
        return
    try:
        meta = decode(Trajectory, unpack(packed[0])).meta
    except BadEntry:
        return
    members, group_meta = dict(zip(positions, packed, strict=True)), replace(meta, id=meta.group, index=0)
    for position in set(range(meta.size)).difference(positions):
        # A placeholder has no id, so the client ignores its score.
        placeholder = Trajectory.failed(replace(meta, id="", index=position), "a worker of release 0.1 has scored it")
        fields = encode_member(group_meta, placeholder)
        members[position] = fields[b"members"]
    fields[b"members"] = b"".join(members[position] for position in range(meta.size))
    args = [group_id, len(positions), meta.size, *chain.from_iterable(fields.items())]
    await broker.script("complete", [groups_stream, parts], args)


def _as_numbers(entry_id: bytes) -> tuple[int, ...]:
    return tuple(map(int, entry_id.split(b"-")))
