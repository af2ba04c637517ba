"""Limits on requests, tokens and concurrency, which all runs on one Redis share if they use the same server and key."""

import asyncio
import hashlib
import logging
import os
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from infra.errors import InputError
from infra.serving.waits import WaitTracker, current_share
from infra.settings.schema import ServerSettings
from infra.streams.broker import Broker
from infra.streams.causes import is_denial
from infra.streams.keys import SHARED_QUOTA, shared_quota
from infra.tasks import race

log = logging.getLogger(__name__)

_MINUTE_MS = 60_000 * 1.05  # The pace is 5% slow, because requests do not arrive as evenly as they leave.
_KEY_HASH_ROUNDS = 50_000


@dataclass
class QuotaUsage:
    """The real cost of a request, which its sender fills in."""

    tokens: int
    retry_after: float = 0.0
    """The seconds for which no worker should send the server anything."""


def server_id(server: ServerSettings) -> str:
    """Return the server's name in a run's own Redis keys."""
    return hashlib.sha256(repr((server.model, sorted(server.urls))).encode()).hexdigest()[:12]


def account_id(server: ServerSettings) -> str:
    """Return the name under which runs share a server's limits. It depends on the model, the URLs and the API key.

    The key goes through a slow hash, as a password would, so that it cannot be recovered from the name.
    """
    key = os.environ.get(server.api_key_env, "").strip() if server.api_key_env else ""
    salt = repr((server.model, sorted(url.rstrip("/") for url in server.urls))).encode()
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(key), salt, _KEY_HASH_ROUNDS).hex()[:16]


class Quota:
    """The rate limits of one server. Their state is in Redis, where `quota.lua` updates it."""

    def __init__(self, server: ServerSettings, broker: Broker, waits: WaitTracker, timeout: float) -> None:
        self._broker, self._waits, self._timeout = broker, waits, timeout
        self._request_ms = _MINUTE_MS / server.requests_per_minute if server.requests_per_minute else 0
        self._token_ms = _MINUTE_MS / server.tokens_per_minute if server.tokens_per_minute else 0
        self._concurrency = server.concurrency or 0
        self._is_limited = bool(self._request_ms or self._token_ms or self._concurrency)
        self._own_keys = broker.keys.quota(server_id(server))
        self._keys = shared_quota(account_id(server)) if self._is_limited else self._own_keys
        # Each share has a line of its own, and only the first of each is in the common line. So shares take turns.
        self._first_of_share: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()
        self._first_in_line = asyncio.Lock()

    @asynccontextmanager
    async def request(self, estimated_tokens: int) -> AsyncIterator[QuotaUsage]:
        """Wait until the limits allow a request. At the end of the block, the usage corrects the estimate."""
        usage = QuotaUsage(estimated_tokens)
        if not self._is_limited:
            yield usage
            return
        request_id = secrets.token_hex(8)
        estimate_ms = estimated_tokens * self._token_ms
        limits = (self._request_ms, self._concurrency, 1000 * (self._timeout + 1))
        started = None
        try:
            async with self._first_of_share.setdefault(current_share.get(), asyncio.Lock()), self._first_in_line:
                started = time.monotonic()
                while wait_ms := await self._call("start", request_id, estimate_ms, *limits):
                    await self._waits.pause(wait_ms / 1000)
                    started = time.monotonic()
            yield usage
        finally:
            if started is not None:  # A request that is cancelled while it asks may have been let in already.
                real_ms = usage.tokens * self._token_ms
                slot_ms = 1000 * (time.monotonic() - started) / self._concurrency if self._concurrency else 0
                extra_ms = max(real_ms, self._request_ms, slot_ms) - max(estimate_ms, self._request_ms)
                await self._call("end", request_id, real_ms - estimate_ms, 1000 * usage.retry_after, extra_ms)

    async def _call(self, action: str, *args: Any) -> int:
        keys = self._keys
        call = asyncio.ensure_future(self._broker.script("quota", keys, [action, self._broker.keys.run, *args]))
        try:
            await race(call, self._waits.report_outage_after(0.2, "Redis does not answer"))
        except InputError as error:
            if keys is self._own_keys or not is_denial(error.__cause__):
                raise
            log.warning("Redis's user may not use %s*, so this run shares no rate limit with others", SHARED_QUOTA)
            self._keys = self._own_keys
            return await self._call(action, *args)
        return int(call.result())
