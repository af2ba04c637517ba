"""The connection to Redis. While Redis is away, a call waits: an outage is a pause."""

import asyncio
import contextlib
import hashlib
import logging
import re
import time
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.resources import files
from itertools import chain
from typing import Any

import hiredis
import redis.asyncio
from redis import exceptions
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from infra.errors import InputError
from infra.messages.codec import Fields
from infra.streams.address import Address
from infra.streams.causes import is_outage, mistake_behind
from infra.streams.keys import Keys

log = logging.getLogger(__name__)

_FIRST_DELAY, _LONGEST_DELAY = 0.05, 1.0
# redis-py closes a connection that gets one of these. After a failover, the host's name leads to another server.
_WORTH_A_NEW_CONNECTION = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.MasterDownError,
)
_CONNECTIONS = 100


class Broker:
    """Replies are raw RESP2. Any call may be sent twice, so each must be safe to repeat."""

    def __init__(self, url: str, run: str, lease: float = 30.0) -> None:
        self.keys = Keys(run)
        self.url, self.lease = url, lease
        self.outage: str | None = None
        """Why calls are waiting, if they are."""
        self._outage_logged = False
        self.last_outage = -float("inf")
        """The monotonic time at which a call last failed."""
        self.reconnects = 0
        """How often a connection has broken. The server may be another since, with less data."""
        self._groups: dict[tuple[str, str], None] = {}
        self._address = address = Address.parse(url)
        self._timeout = float(address.options.get("socket_timeout", 30))
        connections = address.options.get("max_connections") or _CONNECTIONS
        once = Retry(NoBackoff(), 0, _WORTH_A_NEW_CONNECTION)
        self._redis = address.connect(
            redis.asyncio, protocol=2, socket_timeout=None, retry=once, max_connections=connections
        )
        if address.kind != "cluster":
            pool = self._redis.connection_pool
            pool.connection_class = _with_quick_scripts(pool.connection_class)
        # A full pool raises a ConnectionError, which would pass for an outage.
        self._free_connections = asyncio.Semaphore(connections)
        self._sentinels = self._redis.connection_pool.sentinel_manager if address.kind == "sentinel" else None
        self._is_checked = False
        for command in list(self._redis.response_callbacks):
            if not command.startswith(("COMMAND", "CLUSTER")):  # by which a Cluster's client finds its way
                del self._redis.response_callbacks[command]
        self._is_cluster = address.kind == "cluster"
        self.address = str(address)
        """The server, without its password."""

    async def __aenter__(self) -> "Broker":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._redis.aclose()
        if self._sentinels:
            await self._sentinels.aclose()

    async def call(self, *command: Any) -> Any:
        delay = _FIRST_DELAY
        while True:
            try:
                async with self._free_connections:
                    if not self._is_checked:
                        await self._check_the_server()
                    reply = await self._send(command)
            except (exceptions.RedisError, exceptions.RedisClusterException) as error:
                if mistake := mistake_behind(error, self._address):
                    raise InputError(mistake) from error
                if not is_outage(error):
                    raise
                if delay == _LONGEST_DELAY and not self._outage_logged:
                    self._outage_logged = True
                    log.warning("waiting for Redis at %s: %s", self.address, error)
                self.outage, self.last_outage = str(error), time.monotonic()
                self.reconnects += not isinstance(error, exceptions.OutOfMemoryError)
                await asyncio.sleep(delay)
                delay = min(2 * delay, _LONGEST_DELAY)
            else:
                if delay > _FIRST_DELAY:
                    if self._outage_logged:
                        log.warning("Redis at %s is back", self.address)
                    self.outage, self._outage_logged = None, False
                return reply

    async def _check_the_server(self) -> None:
        info: dict[str, str] = {}
        with contextlib.suppress(exceptions.ResponseError):  # an ACL may forbid it, and fakeredis lacks it
            info = dict(re.findall(r"(?m)^(\w+):(\S*)", (await self._send(["INFO"])).decode(errors="replace")))
        if re.match(r"[0-6]\.", version := info.get("redis_version", "")):
            raise InputError(f"Redis at {self.address} has version {version}. It must be 7 or later")
        policy = info.get("maxmemory_policy", "noeviction")
        if policy != "noeviction" and info.get("maxmemory") != "0" and not self._is_checked:
            log.warning(
                "Redis at %s has maxmemory-policy %s, so it will drop a run's keys when it is full. Set noeviction",
                self.address,
                policy,
            )
        self._is_checked = True

    async def _send(self, command: Sequence[Any]) -> Any:
        """With a time-out of its own, redis-py starts a task for each write, and may swallow a cancellation."""
        try:
            async with asyncio.timeout(self._timeout):
                if not self._is_cluster:
                    return await self._redis.execute_command(*command)
                # All of a run's keys are in one slot, so no command needs to be searched for its keys.
                node = (await self._redis.initialize()).get_node_from_key(self.keys.state)
                return await self._redis.execute_command(*command, target_nodes=node)
        except TimeoutError:
            # The idle connections are most likely dead too, and each would cost another time-out.
            await (self._redis.aclose() if self._is_cluster else self._redis.connection_pool.disconnect(False))
            raise exceptions.TimeoutError(f"no answer in {self._timeout:g} s") from None

    async def script(self, name: str, keys: Sequence[str], args: Sequence[Any]) -> Any:
        """Run `lua/NAME.lua`."""
        source, digest = _script(name)
        try:
            return await self.call("EVALSHA", digest, len(keys), *keys, *args)
        except exceptions.NoScriptError:
            return await self.call("EVAL", source, len(keys), *keys, *args)

    async def create_groups(self, groups: Iterable[tuple[str, str]]) -> None:
        """A new group starts at the beginning of its stream, so entries that came before it are delivered too.

        Those of earlier calls are created again. Redis loses them together, and one alone would trim for all.
        """
        self._groups |= dict.fromkeys(groups)
        for stream, group in list(self._groups):
            try:
                await self.call("XGROUP", "CREATE", stream, group, "0", "MKSTREAM")
            except exceptions.ResponseError as error:
                if "BUSYGROUP" not in str(error):
                    raise

    async def read_after(self, stream: str, last_id: bytes, seconds: float = 10.0) -> list[tuple[bytes, Fields]]:
        """Wait a while for entries that follow `last_id`, outside any consumer group."""
        return entries_of(await self.call("XREAD", "BLOCK", self.block(seconds), "STREAMS", stream, last_id))

    async def groups_of(self, stream: str) -> list[dict[bytes, Any]]:
        """What XINFO says of each consumer group, if the stream exists."""
        try:
            return [as_dict(flat) for flat in await self.call("XINFO", "GROUPS", stream)]
        except exceptions.ResponseError as error:
            if "no such key" not in str(error):
                raise
            return []

    async def backlog(self, stream: str, group: str) -> int:
        """How many entries the group has not finished: those that it has not read, and those that it holds."""
        infos = [info for info in await self.groups_of(stream) if info[b"name"] == group.encode()]
        if not infos:
            return 0
        # After a deletion, or a trim past the group, Redis gives no lag or too large a one.
        length, lag = await self.call("XLEN", stream), infos[0].get(b"lag")
        return int(length if lag is None else min(length, lag + infos[0][b"pending"]))

    def block(self, seconds: float) -> int:
        """The BLOCK argument for a wait of up to `seconds`, kept below the socket's time-out."""
        return max(1, int(1000 * min(seconds, self._timeout / 2)))


def as_dict(flat: Sequence[Any]) -> dict[bytes, Any]:
    return dict(zip(items := iter(flat), items, strict=False))


def counted(fields: Fields) -> list[Any]:
    """An entry as our scripts take it: the number of arguments, then names and values in turn."""
    return [2 * len(fields), *chain.from_iterable(fields.items())]


def entries_of(reply: Any) -> list[tuple[bytes, Fields]]:
    """The entries in the reply to a read of one stream."""
    return [(entry_id, as_dict(flat)) for entry_id, flat in reply[0][1]] if reply else []


@cache
def _with_quick_scripts(connection: Any) -> type:
    """redis-py goes over each argument three times in Python, which takes an eighth of a reward worker's time."""

    def pack_command(self: Any, *args: Any) -> Any:
        return [hiredis.pack_command(args)] if args[0] == "EVALSHA" else connection.pack_command(self, *args)

    return type(connection.__name__, (connection,), {"pack_command": pack_command})


@cache
def _script(name: str) -> tuple[bytes, str]:
    source = (files("infra.streams") / "lua" / f"{name}.lua").read_bytes()
    return source, hashlib.sha1(source, usedforsecurity=False).hexdigest()
