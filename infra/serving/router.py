"""The one way to call a model server. It picks a replica, and tells an outage from a request that is at fault."""

import asyncio
import contextlib
import json
import os
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from infra.errors import InputError, RunError, ServerError
from infra.messages.values import pack, unpack
from infra.serving.quota import Quota, name_of
from infra.serving.replies import is_busy, lacks_credit, seconds_to_stay_away, status_meant
from infra.serving.route import Route
from infra.serving.waits import Waits
from infra.settings.schema import ServerSettings
from infra.streams.broker import Broker
from infra.tasks import race

_ATTEMPTS = 3  # of a request that gets a 5xx from a server that answers others
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.25, 10.0
_BYTES_PER_TOKEN = 3
_WEEK = 7 * 24 * 3600


class Request(NamedTuple):
    method: str
    path: str
    body: bytes


class Reply(NamedTuple):
    status: int
    body: bytes
    content_type: str = "application/json"


@dataclass(eq=False)
class Replica:
    url: str
    in_flight: int = 0
    last_used: float = 0.0
    rests_until: float = 0.0
    backoff: float = _FIRST_BACKOFF
    trouble: str = ""
    probing: asyncio.Lock = field(default_factory=asyncio.Lock)
    last_probed: float = 0.0
    worked: bool = False

    def rest(self, trouble: str, seconds: float | None = None) -> None:
        """Requests that fail together lengthen the rest once."""
        now = time.monotonic()
        if seconds is None and now >= self.rests_until:
            seconds, self.backoff = self.backoff, min(2 * self.backoff, _LONGEST_BACKOFF)
        self.rests_until, self.trouble = max(self.rests_until, now + (seconds or 0)), f"{self.url} {trouble}"


class _Silence(Exception):
    def __init__(self, replica: Replica) -> None:
        self.replica = replica


def naive(replicas: Sequence[Replica], now: float) -> Replica | None:
    """The healthy replica with the fewest requests in flight."""
    healthy = [replica for replica in replicas if replica.rests_until <= now]
    return min(healthy, key=lambda replica: (replica.in_flight, replica.last_used), default=None)


class Router:
    def __init__(self, server: ServerSettings, broker: Broker, waits: Waits, timeout: float | None) -> None:
        """Use it on one event loop. `timeout` is for one request to one replica."""
        if not server.urls:
            raise InputError("only `run`, `score` and `check` launch replicas. Start them, and give server.urls")
        self.model, self.tokenizer = server.model, server.tokenizer or server.model
        self.replicas = [Replica(url.rstrip("/")) for url in server.urls]
        self._quota, self._waits, self._timeout = Quota(server, broker, waits, timeout or 0), waits, timeout
        self._key = os.environ.get(server.api_key_env, "").strip() if server.api_key_env else ""
        if server.api_key_env and not self._key:
            raise InputError("the variable that api_key_env names is not set")
        # Not the session's headers, which aiohttp would send to a proxy too.
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._proxies = {replica.url: _proxy_for(replica.url) for replica in self.replicas}
        self._session: aiohttp.ClientSession | None = None
        self._known_good: Request | None = None
        self._broker, self._known_good_key = broker, broker.keys.known_good(name_of(server))

    async def post(self, path: str, body: Any) -> Any:
        """Raises ServerError if the request is at fault, and RunError if no request could succeed."""
        reply = await self.send(Request("POST", path, json.dumps(body).encode()))
        if reply.status != 200:
            raise ServerError(self.describe(reply))
        with contextlib.suppress(ValueError):
            if isinstance(fields := json.loads(reply.body), dict):
                return fields
        raise ServerError(f"expected a JSON object, and it {self.describe(reply)}")

    async def send(self, request: Request) -> Reply:
        """Wait out a 429, a connection error, or a 5xx while other requests fail too, and try other replicas."""
        attempts, candidates = 0, list(self.replicas)
        while True:
            try:
                replica, reply = await self._try(request, candidates)
            except _Silence as silence:
                candidates.remove(silence.replica)
                if candidates:
                    continue
                raise ServerError(f"timed out after {self._timeout:g} s") from None
            # Credit that runs out during a run can be topped up, so that is an outage.
            if reply and lacks_credit(reply.status, reply.body) and not await self._one_that_worked():
                raise RunError(f"{replica.url} {self.describe(reply)}. Check the credit of its key")
            if reply is None or is_busy(reply.status, reply.body):
                continue
            # A gateway that moderates answers 403 to a single input.
            if reply.status in (401, 404) or (reply.status == 403 and not await self._works(replica)):
                raise RunError(f"{replica.url} {self.describe(reply)}. Check its URL, model and key")
            if reply.status == 200 and request.body:
                await self._remember(request)
            if reply.status < 500 or (attempts := attempts + await self._works(replica)) == _ATTEMPTS:
                return reply

    @contextlib.asynccontextmanager
    async def chosen(self, route: Route) -> AsyncIterator[Replica]:
        """For a caller with its own rules for `exchange`: the route's replica while it is healthy, else the best."""
        await self._until_one_is_healthy(self.replicas)
        now = time.monotonic()
        replica = naive([r for r in self.replicas if r.url == route.url], now) or naive(self.replicas, now)
        assert replica is not None
        route.url, replica.last_used = replica.url, now
        replica.in_flight += 1
        try:
            yield replica
        finally:
            replica.in_flight -= 1

    async def exchange(self, replica: Replica, request: Request) -> Reply | None:
        """One attempt, outside the limits. None if the replica cannot be reached."""
        return (await self._exchange(replica, request))[0]

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _remember(self, request: Request) -> None:
        """Keep a request that works, also for processes that have had none. It is how a replica is probed."""
        is_first, self._known_good = self._known_good is None, request
        if is_first:
            await race(self._broker.call("SET", self._known_good_key, pack(request), "EX", _WEEK), asyncio.sleep(0.2))

    async def _one_that_worked(self) -> Request | None:
        if not self._known_good and (shared := await self._broker.call("GET", self._known_good_key)):
            self._known_good = Request(*unpack(shared))
        return self._known_good

    async def _works(self, replica: Replica) -> bool:
        """Whether a replica that has just refused a request answers one that has worked before."""
        refused = time.monotonic()
        async with replica.probing:
            if (probe := await self._one_that_worked()) and replica.last_probed < refused:
                reply = None
                async with self._quota.request(_estimate_tokens(probe.body)) as use:
                    with contextlib.suppress(_Silence):
                        reply, _ = await self._exchange(replica, probe)
                    use.tokens = _tokens_used(reply, use.tokens)
                replica.last_probed, replica.worked = time.monotonic(), reply is not None and reply.status == 200
            return replica.worked

    async def _try(self, request: Request, candidates: Sequence[Replica]) -> tuple[Replica, Reply | None]:
        """One attempt, on the best replica, as soon as one is healthy and the limits allow it."""
        while True:
            await self._until_one_is_healthy(candidates)
            async with self._quota.request(_estimate_tokens(request.body)) as use:
                if (replica := naive(candidates, time.monotonic())) is None:
                    use.tokens = 0
                    continue
                reply, retry_after = await self._exchange(replica, request)
                use.tokens = _tokens_used(reply, use.tokens)
                use.retry_after = retry_after if len(self.replicas) == 1 else 0.0
                return replica, reply

    async def _until_one_is_healthy(self, candidates: Sequence[Replica]) -> None:
        while naive(candidates, now := time.monotonic()) is None:
            first = min(candidates, key=lambda replica: replica.rests_until)
            await self._waits.pause(min(first.rests_until - now, 1.0), first.trouble)

    async def _exchange(self, replica: Replica, request: Request) -> tuple[Reply | None, float]:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=self._timeout, sock_connect=min(5.0, (self._timeout or 10) / 2)),
        )
        replica.in_flight, replica.last_used = replica.in_flight + 1, time.monotonic()
        try:
            url, proxy = _join(replica.url, request.path), self._proxies[replica.url]
            async with self._session.request(
                request.method, url, data=request.body or None, headers=self._headers, proxy=proxy
            ) as response:
                body = await response.read()
        except aiohttp.ClientError as error:
            replica.rest(f"cannot be reached ({type(error).__name__})")
            return None, 0.0
        except TimeoutError:
            replica.rest("did not answer in time")
            raise _Silence(replica) from None
        finally:
            replica.in_flight -= 1
        if request.method == "POST" and any(earlier.status in (301, 302) for earlier in response.history):
            moved_to = response.url.with_query(None)
            raise RunError(f"{replica.url} redirects to {moved_to}, which loses the request's body. Check its URL")
        reply = Reply(status_meant(response.status, body), body, response.content_type)
        retry_after = seconds_to_stay_away(response.headers)
        if is_busy(reply.status, body) or reply.status >= 500:
            replica.rest(self.describe(reply), retry_after)
        elif reply.status == 200:
            replica.backoff = _FIRST_BACKOFF
        return reply, retry_after or 0.0

    def describe(self, reply: Reply) -> str:
        text = " ".join(reply.body[:2000].decode(errors="replace").split())
        return f"answered {reply.status}: {(text.replace(self._key, '…') if self._key else text)[:300]}"


def _join(base: str, path: str) -> str:
    """A base URL with a path, such as `https://host/v1`, stands for the `/v1` of the OpenAI routes."""
    path = "/" + path.removeprefix("/")  # one that was read from Redis must not change the host
    if urlsplit(base).path and path.startswith("/v1/"):
        return base + path.removeprefix("/v1")
    return base.removesuffix("/v1") + path


def _proxy_for(url: str) -> str | None:
    """`HTTPS_PROXY`, unless `NO_PROXY` names the host. Plain HTTP is for replicas nearby, and goes straight."""
    parts = urlsplit(url)
    proxy = getproxies().get("https") if parts.scheme == "https" and not proxy_bypass(parts.netloc) else None
    return proxy if proxy is None or "://" in proxy else f"http://{proxy}"


def _estimate_tokens(body: bytes) -> int:
    try:
        fields = json.loads(body)
        reply = int(fields.get("max_tokens") or fields.get("max_completion_tokens") or 0)
    except (ValueError, TypeError, AttributeError):
        reply = 0
    return len(body) // _BYTES_PER_TOKEN + reply


def _tokens_used(reply: Reply | None, estimate: int) -> int:
    if reply is None or reply.status != 200:
        return 0
    try:
        return int(json.loads(reply.body)["usage"]["total_tokens"])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return estimate
