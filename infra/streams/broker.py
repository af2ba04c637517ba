"""The connection to Redis, which every role uses for every command."""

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
from typing import Any, Literal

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

ScriptName = Literal[
    "append", "cache", "cancel", "compact", "complete", "device", "discard", "finish", "heartbeat", "lease", "lock",
    "move", "now", "quota", "reclaim", "release", "renew", "sort", "submit", "sweep", "take", "withdraw",
]  # fmt: skip
"""The scripts in the folder `lua`. Each describes its keys and arguments at its top.

A line `--include NAME …` in a script stands for those files of `lua/shared`.
"""

_FIRST_DELAY, _LONGEST_DELAY = 0.05, 1.0
# redis-py closes a connection that gets one of these errors. After a failover, a new connection finds the new master.
_RECONNECT_ERRORS = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.MasterDownError,
)
_DEFAULT_MAX_CONNECTIONS = 100


class Broker:
    """A connection pool to one run's Redis, whose calls wait for as long as Redis is down.

    A call is sent again after an outage, so every command must be safe to repeat. Replies are raw RESP2: bytes,
    integers and flat lists.

        async with Broker("redis://localhost:6379", run="quickstart") as broker:
            waiting_scores = await broker.call("XLEN", broker.keys.scores)
    """

    def __init__(self, url: str, run: str, lease: float = 30.0) -> None:
        self.keys = Keys(run)
        self.url = url
        self.lease = lease
        """The seconds within which a dead worker's work is taken over: `redis.lease`."""
        self.outage: str | None = None
        """The error that calls are waiting out, if there is one."""
        self.last_outage = -float("inf")
        """The monotonic time at which a call last failed."""
        self.reconnects = 0
        """How often a connection has broken. After a break, the server may be a different one that has less data."""
        self._address = address = Address.parse(url)
        self.address = str(address)
        """The server's address, without its password."""
        self._outage_logged = False
        self._is_server_checked = False
        self._groups: dict[tuple[str, str], None] = {}
        self._is_cluster = address.kind == "cluster"
        self._timeout = float(address.options.get("socket_timeout", 30))

        connections = address.options.get("max_connections") or _DEFAULT_MAX_CONNECTIONS
        # Calls queue here, because a full pool raises a ConnectionError, which would look like an outage.
        self._free_connections = asyncio.Semaphore(connections)
        no_retry = Retry(NoBackoff(), 0, _RECONNECT_ERRORS)
        self._redis = address.connect(
            redis.asyncio, protocol=2, socket_timeout=None, retry=no_retry, max_connections=connections
        )
        self._sentinels = self._redis.connection_pool.sentinel_manager if address.kind == "sentinel" else None
        if not self._is_cluster:
            pool = self._redis.connection_pool
            pool.connection_class = _with_fast_script_calls(pool.connection_class)
        # Without callbacks, replies stay raw. A Cluster's client needs its own commands parsed to find the nodes.
        for command in list(self._redis.response_callbacks):
            if not command.startswith(("COMMAND", "CLUSTER")):
                del self._redis.response_callbacks[command]

    @property
    def lease_ms(self) -> int:
        return int(self.lease * 1000)

    async def __aenter__(self) -> "Broker":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._redis.aclose()
        if self._sentinels:
            await self._sentinels.aclose()

    async def call(self, *command: Any) -> Any:
        """Send a command and return its reply, retrying through any outage. A mistake in the URL raises InputError."""
        delay = _FIRST_DELAY
        while True:
            try:
                async with self._free_connections:
                    if not self._is_server_checked:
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
        """Refuse a Redis before version 7, and warn of one that evicts keys."""
        info: dict[str, str] = {}
        with contextlib.suppress(exceptions.ResponseError):  # An ACL may forbid INFO, and fakeredis lacks it.
            info = dict(re.findall(r"(?m)^(\w+):(\S*)", (await self._send(["INFO"])).decode(errors="replace")))
        if re.match(r"[0-6]\.", version := info.get("redis_version", "")):
            raise InputError(f"Redis at {self.address} has version {version}. It must be 7 or later")
        policy = info.get("maxmemory_policy", "noeviction")
        if policy != "noeviction" and info.get("maxmemory") != "0" and not self._is_server_checked:
            log.warning(
                "Redis at %s has maxmemory-policy %s, so it will drop a run's keys when it is full. Set noeviction",
                self.address,
                policy,
            )
        self._is_server_checked = True

    async def _send(self, command: Sequence[Any]) -> Any:
        """Send a command once, with a time-out.

        The time-out is ours, because with its own, redis-py starts a task for each write and may swallow a
        cancellation.
        """
        try:
            async with asyncio.timeout(self._timeout):
                if not self._is_cluster:
                    return await self._redis.execute_command(*command)
                # All of a run's keys are in one slot. Only a script may use other keys, which runs share.
                key = command[3] if command[0] in ("EVALSHA", "EVAL") and command[2] else self.keys.state
                node = (await self._redis.initialize()).get_node_from_key(key)
                return await self._redis.execute_command(*command, target_nodes=node)
        except TimeoutError:
            # The idle connections are most likely dead too, and each would cost another time-out.
            await (self._redis.aclose() if self._is_cluster else self._redis.connection_pool.disconnect(False))
            raise exceptions.TimeoutError(f"no answer in {self._timeout:g} s") from None

    async def script(self, name: ScriptName, keys: Sequence[str], args: Sequence[Any]) -> Any:
        """Run `lua/NAME.lua` atomically, and return its reply."""
        source, digest = _load_script(name)
        try:
            return await self.call("EVALSHA", digest, len(keys), *keys, *args)
        except exceptions.NoScriptError:
            return await self.call("EVAL", source, len(keys), *keys, *args)

    async def now(self) -> int:
        """Return the Unix time in ms by Redis's clock."""
        try:
            seconds, micros = map(int, await self.call("TIME"))
        except (exceptions.ResponseError, InputError):  # Some managed servers refuse TIME. The script has to write.
            return int(await self.script("now", [self.keys.clock], []))
        return seconds * 1000 + micros // 1000

    async def create_groups(self, groups: Iterable[tuple[str, str]]) -> None:
        """Create consumer groups, given as (stream, group), unless they exist. Each reads its stream from the start.

        The groups of earlier calls are created again too. Redis loses all groups together, and if only one came back,
        it would trim entries that the others have not read.
        """
        self._groups |= dict.fromkeys(groups)
        for stream, group in list(self._groups):
            try:
                await self.call("XGROUP", "CREATE", stream, group, "0", "MKSTREAM")
            except exceptions.ResponseError as error:
                if "BUSYGROUP" not in str(error):
                    raise

    async def read_after(self, stream: str, last_id: bytes, seconds: float = 10.0) -> list[tuple[bytes, Fields]]:
        """Return the entries after `last_id`, waiting up to `seconds` for the first. This uses no consumer group."""
        return entries_of(await self.call("XREAD", "BLOCK", self.block(seconds), "STREAMS", stream, last_id))

    async def groups_of(self, stream: str) -> list[dict[bytes, Any]]:
        """Return XINFO's description of each consumer group of a stream. A missing stream has no groups."""
        try:
            return [as_dict(flat) for flat in await self.call("XINFO", "GROUPS", stream)]
        except exceptions.ResponseError as error:
            if "no such key" not in str(error):
                raise
            return []

    async def backlog(self, stream: str, group: str) -> int:
        """Return the number of entries that a consumer group has not finished: the unread and the pending ones."""
        infos = [info for info in await self.groups_of(stream) if info[b"name"] == group.encode()]
        if not infos:
            return 0
        # After a deletion, or a trim past the group, Redis gives no lag, or a lag that is too large.
        length = await self.call("XLEN", stream)
        lag = infos[0].get(b"lag")
        return int(length if lag is None else min(length, lag + infos[0][b"pending"]))

    def block(self, seconds: float) -> int:
        """Return the BLOCK argument, in ms, for a wait of up to `seconds`. It stays below the time-out of a call."""
        return max(1, int(1000 * min(seconds, self._timeout / 2)))


def as_dict(flat: Sequence[Any]) -> dict[bytes, Any]:
    """Turn a raw reply of alternating names and values into a dictionary."""
    return dict(zip(items := iter(flat), items, strict=False))


def as_script_args(fields: Fields) -> list[Any]:
    """Flatten an entry into arguments for a Lua script: their number, and then alternating names and values."""
    return [2 * len(fields), *chain.from_iterable(fields.items())]


def entries_of(reply: Any) -> list[tuple[bytes, Fields]]:
    """Return the entries in the raw reply to an XREAD or XREADGROUP of one stream."""
    return [(entry_id, as_dict(flat)) for entry_id, flat in reply[0][1]] if reply else []


@cache
def _with_fast_script_calls(connection: Any) -> type:
    """Return a subclass of a redis-py connection class that has hiredis encode script calls.

    redis-py goes over each argument three times in Python, which takes an eighth of a reward worker's time.
    """

    def pack_command(self: Any, *args: Any) -> Any:
        return [hiredis.pack_command(args)] if args[0] == "EVALSHA" else connection.pack_command(self, *args)

    return type(connection.__name__, (connection,), {"pack_command": pack_command})


@cache
def _load_script(name: str) -> tuple[bytes, str]:
    """Return a script's source and the digest by which Redis knows it."""
    folder = files("infra.streams") / "lua"

    def included(line: re.Match[bytes]) -> bytes:
        return b"".join((folder / "shared" / f"{part}.lua").read_bytes() for part in line[1].decode().split())

    source = re.sub(rb"(?m)^--include (.*)$", included, (folder / f"{name}.lua").read_bytes())
    return source, hashlib.sha1(source, usedforsecurity=False).hexdigest()
