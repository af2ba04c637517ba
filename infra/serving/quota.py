"""Limits on requests, tokens and concurrency that all workers of a run share through Redis."""

import asyncio
import hashlib
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from infra.serving.waits import Waits
from infra.settings.schema import ServerSettings
from infra.streams.broker import Broker
from infra.tasks import race

_MINUTE_MS = 60_000 * 1.05  # a little slow, because requests do not arrive as evenly as they leave


@dataclass
class Use:
    """What a request turned out to cost."""

    tokens: int
    retry_after: float = 0.0


def name_of(server: ServerSettings) -> str:
    """In keys. Rewards that use one model at the same URLs share its limits."""
    return hashlib.sha256(repr((server.model, sorted(server.urls))).encode()).hexdigest()[:12]


class Quota:
    def __init__(self, server: ServerSettings, broker: Broker, waits: Waits, timeout: float) -> None:
        self._broker, self._waits, self._timeout = broker, waits, timeout
        self._keys = broker.keys.quota(name_of(server))
        self._request_ms = _MINUTE_MS / server.requests_per_minute if server.requests_per_minute else 0
        self._token_ms = _MINUTE_MS / server.tokens_per_minute if server.tokens_per_minute else 0
        self._concurrency = server.concurrency or 0
        self._first_in_line = asyncio.Lock()

    @asynccontextmanager
    async def request(self, estimated_tokens: int) -> AsyncIterator[Use]:
        use, name = Use(estimated_tokens), secrets.token_hex(8)
        if not (self._request_ms or self._token_ms or self._concurrency):
            yield use
            return
        limits = (self._request_ms, self._concurrency, 1000 * (self._timeout + 1))
        async with self._first_in_line:
            while wait_ms := await self._call("start", name, estimated_tokens * self._token_ms, *limits):
                await self._waits.pause(min(wait_ms / 1000, 0.5))  # a request that ends may give tokens back
        try:
            yield use
        finally:
            await self._call("end", name, (use.tokens - estimated_tokens) * self._token_ms, 1000 * use.retry_after)

    async def _call(self, *args: Any) -> int:
        call = asyncio.ensure_future(self._broker.script("quota", self._keys, args))
        await race(call, self._waits.forever(0.2, "Redis does not answer"))
        return int(call.result())
