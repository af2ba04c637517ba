"""Sends one HTTP request to one replica. All requests to model servers and to `rewardstream serve` go through here.

Beside the standard library, this module needs only aiohttp, so it works in the light install for verl and TRL.
"""

import asyncio
import os
import time
from functools import cache
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from infra import descriptors
from infra.errors import InputError, RunError, ServerError
from infra.serving.replicas import Replica
from infra.serving.responses import HttpResponse, effective_status, summary_of
from infra.serving.retries import ResponseKind, classify, parse_retry_after
from infra.serving.waits import WaitTracker

MAX_BODY = 64 * 2**20
CONNECT_SECONDS = 5.0
"""A replica that accepts no connection within this time counts as unreachable."""

_SHARE_OF_DESCRIPTORS = 0.75  # The rest are left for the process's other needs, such as Redis.
_SHORTAGE_SECONDS = 0.1
_IDLE_SECONDS = 4.0  # vLLM closes a connection after 5 idle seconds, and a request sent just then would be lost.


class HttpRequest(NamedTuple):
    """A request that can go to any replica of a server."""

    method: str
    path: str
    body: bytes = b""


class ReplicaTimeout(Exception):
    """The error of a replica that has accepted a request, and has not answered in time."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica


class Transport:
    """A pool of HTTP connections that carries one API key. It never retries. Use it on one event loop."""

    def __init__(
        self,
        api_key_env: str | None,
        timeout: float | None,
        waits: WaitTracker | None = None,
        *,
        api_key: str = "",
        max_reply_bytes: int = MAX_BODY,
    ) -> None:
        """The key is in the variable that `api_key_env` names, or else is `api_key`.

        `waits` is told when a request has to wait for a file descriptor.
        """
        self._key = os.environ.get(api_key_env, "").strip() if api_key_env else api_key
        if api_key_env and not self._key:
            raise InputError("the variable that api_key_env names is not set")
        # These are sent with each request, because aiohttp would send a session's headers to a proxy too.
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._timeout, self._max_reply_bytes = timeout, max_reply_bytes
        self._waits = waits or WaitTracker()
        self._proxy_for = cache(_proxy_for)
        self._session: aiohttp.ClientSession | None = None
        self._connections = 0

    async def exchange(
        self, replica: Replica, request: HttpRequest, timeout: float | None = None
    ) -> HttpResponse | None:
        """Make one attempt, whatever the rate limits say, and update the replica's health from the result.

        Returns None if the replica cannot be reached, and raises ReplicaTimeout if it does not answer in time.
        While this process has no file descriptor to spare, the request waits. The time-out does not count that wait.
        """
        replica.in_flight += 1
        replica.last_used = time.monotonic()
        try:
            while (answer := await self._send(replica, request, timeout or self._timeout)) is None:
                await self._waits.pause(_SHORTAGE_SECONDS, descriptors.describe_shortage())
        except aiohttp.ClientError as error:
            replica.back_off(f"cannot be reached ({type(error).__name__})")
            return None
        except TimeoutError:
            replica.back_off("did not answer in time")
            raise ReplicaTimeout(replica) from None
        finally:
            replica.in_flight -= 1
        head, body = answer
        if request.method == "POST" and any(earlier.status in (301, 302) for earlier in head.history):
            moved_to = head.url.with_query(None)
            raise RunError(f"{replica.url} redirects to {moved_to}, which loses the request's body. Check its URL")
        status = effective_status(head.status, body)
        response = HttpResponse(status, body, head.content_type, parse_retry_after(head.headers))
        kind = classify(response)
        if kind.needs_backoff:
            replica.back_off(self.describe(response), response.retry_after)
        elif kind is ResponseKind.SUCCESS:
            replica.note_success()
        return response

    def describe(self, response: HttpResponse) -> str:
        """Return the status and the start of the body, without the API key, for use in an error message."""
        text = summary_of(response.body)
        if self._key:
            text = text.replace(self._key, "…")
        return f"answered {response.status}: {text[:300]}"

    async def ask_once(self, url: str, request: HttpRequest, seconds: float) -> HttpResponse | None:
        """Make one attempt on a server whose health nobody tracks. Returns None if it cannot be reached.

        Raises TimeoutError after `seconds`, which include any wait for a file descriptor or a connection.
        """
        async with asyncio.timeout(seconds):
            return await self.exchange(Replica(url), request)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def __aenter__(self) -> "Transport":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _send(
        self, replica: Replica, request: HttpRequest, timeout: float | None
    ) -> tuple[aiohttp.ClientResponse, bytes] | None:
        """Return the response and its body, or None if there is no file descriptor for the request."""
        if self._connections >= descriptors.limit() * _SHARE_OF_DESCRIPTORS:
            return None
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS)
        )
        connect_seconds = min(CONNECT_SECONDS, timeout / 2) if timeout else CONNECT_SECONDS
        # Azure's versioned routes take the key in a header of their own, which a redirect would pass to any host.
        azure_key = {"api-key": self._key} if self._key and _is_azure(replica.url) else {}
        self._connections += 1
        try:
            async with self._session.request(
                request.method,
                _join(replica.url, request.path),
                data=request.body or None,
                headers=self._headers | azure_key,
                allow_redirects=not azure_key,
                proxy=self._proxy_for(replica.url),
                timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=connect_seconds),
            ) as response:
                return response, await _read(response, self._max_reply_bytes)
        except aiohttp.ClientConnectorError as error:
            if descriptors.is_shortage(error):
                return None
            raise
        finally:
            self._connections -= 1


async def _read(response: aiohttp.ClientResponse, max_bytes: int) -> bytes:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > max_bytes:
            raise ServerError(f"the server's reply is over {max_bytes >> 20} MiB")
    return bytes(body)


def _join(base: str, path: str) -> str:
    """Return a route's URL. A base URL's path, as in `https://host/v1`, stands for the `/v1` of the OpenAI routes.

    The base URL may have a query, and may end in the route for chat, as the URL that Azure shows for a model does.
    """
    base, _, base_query = base.partition("?")
    base = base.rstrip("/").removesuffix("/chat/completions")
    path, _, query = path.partition("?")
    path = "/" + path.removeprefix("/")  # A path that was read from Redis must not change the host.
    if urlsplit(base).path and path.startswith("/v1/"):
        url = base + path.removeprefix("/v1")
    else:
        url = base.removesuffix("/v1") + path
    query = "&".join(filter(None, (base_query, query)))
    return f"{url}?{query}" if query else url


def _is_azure(url: str) -> bool:
    return "?" in url and "api-version" in parse_qs(urlsplit(url).query)


def _proxy_for(url: str) -> str | None:
    """Return `HTTPS_PROXY`, unless `NO_PROXY` names the host. Plain HTTP is for nearby replicas, and uses no proxy."""
    parts = urlsplit(url)
    proxy = getproxies().get("https") if parts.scheme == "https" and not proxy_bypass(parts.netloc) else None
    return proxy if proxy is None or "://" in proxy else f"http://{proxy}"
