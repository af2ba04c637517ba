"""Watches whether the pools are getting through their work, so that a client in a moving queue does not give up."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from infra.streams.broker import Broker
from infra.streams.keys import POOL, SHADOW


class PoolMonitor:
    """An observer of the pools' consumer groups, which notes when every busy pool last finished some work."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self.last_advance = -float("inf")
        """The monotonic time at which every busy pool was last seen to have finished more entries."""

    async def watch(self, interval: float, is_waiting: Callable[[], bool]) -> None:
        """Check the pools every `interval` seconds while `is_waiting()`, until cancelled.

        During a reward's outage, other clients' scores count as an advance only while there is a queue. Without a
        queue, this client's own samples may be the ones that are stuck.
        """
        before: dict[str, int] = {}
        while True:
            await asyncio.sleep(interval)
            pools = await self._pools() if is_waiting() else {}
            finished = {
                name: sum((g.get(b"entries-read") or 0) - g[b"pending"] for g in groups)
                for name, groups in pools.items()
            }
            queued = {name for name, groups in pools.items() if await self._has_queue(name, groups)}
            busy = queued | {name for name, groups in pools.items() if any(group[b"pending"] for group in groups)}
            all_advance = busy and all(finished[name] != before.get(name, finished[name]) for name in busy)
            if all_advance and (queued or not await self._broker.call("EXISTS", self._broker.keys.waiting)):
                self.last_advance = time.monotonic()
            before = finished

    async def slowest_group(self) -> str:
        """Return the quoted name of the consumer group with the largest backlog in `trajectories`."""
        stream = self._broker.keys.trajectories
        names = [group[b"name"].decode() for group in await self._broker.groups_of(stream)]
        backlogs = {name: await self._broker.backlog(stream, name) for name in names if not name.startswith(SHADOW)}
        return repr(max(backlogs, key=backlogs.__getitem__, default="pool:…"))

    async def _has_queue(self, name: str, groups: list[dict[bytes, Any]]) -> bool:
        """Return whether entries wait for a worker of a pool, either unread or in their shares' queues."""
        keys = self._broker.keys
        queued = [keys.queued(stream, name) for stream in (keys.trajectories, keys.groups(name.removeprefix(POOL)))]
        return any(group.get(b"lag") != 0 for group in groups) or bool(await self._broker.call("EXISTS", *queued))

    async def _pools(self) -> dict[str, list[dict[bytes, Any]]]:
        """Return XINFO's view of each pool's consumer groups, on `trajectories` and on the pool's stream of groups."""
        keys, pools = self._broker.keys, {}
        for group in await self._broker.groups_of(keys.trajectories):
            if (name := group[b"name"].decode()).startswith(POOL):
                pools[name] = [group, *await self._broker.groups_of(keys.groups(name.removeprefix(POOL)))]
        return pools
