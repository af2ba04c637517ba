"""A client's link to reward workers through `rewardstream serve`.

Beside the standard library, this module needs only aiohttp, so it works in the light install for verl and TRL.
"""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from infra.errors import InputError
from infra.messages.sample import Sample, sample_kwargs
from infra.messages.substitutes import plain_substitute
from infra.serving.replicas import Replica
from infra.serving.responses import HttpResponse, json_object
from infra.serving.retries import RetryDecision, RetryPolicy
from infra.serving.transport import HttpRequest, Transport
from infra.tasks import gather_or_cancel, race
from infra.terminal import printable
from rewardstream.scoring.link import ScoreAll
from rewardstream.scoring.score import Score

log = logging.getLogger(__name__)

# A call has about as much in flight as a call through Redis: 2,048 samples, or 64 MiB.
_REQUESTS_PER_CALL, _REQUEST_SAMPLES, _REQUEST_BYTES = 8, 256, 8 * 2**20
_MAX_OPEN_REQUESTS = 512  # verl makes one call for each sample, and each open request takes a file descriptor.
_MAX_REPLY_BYTES = 2**33  # Each score may have a MiB of metrics.
_HEALTH = HttpRequest("GET", "/health")
_SCORE_FIELDS = [each.name for each in fields(Score)]
_ENCODER = json.JSONEncoder(default=plain_substitute, separators=(",", ":"))


class _JsonGroup(NamedTuple):
    """Neighbouring samples with the same prompt, as JSON. They must reach the server in one request."""

    start: int
    """The index of the first sample in its call."""
    rows: list[str]


@dataclass
class _HttpCall:
    """The state of one call of `Client.score`."""

    scores: list[Score | None]
    last_sign: float = field(default_factory=time.monotonic)
    """When the server last showed that it works."""
    trouble: str = ""
    """What last went wrong."""


class HttpLink:
    """A `ScoringLink` that posts samples to a server. It sends a request again after a 429, a 5xx or an outage."""

    can_reconnect = True

    def __init__(self, url: str, token: str | None, patience: float, chosen: tuple[str, ...]) -> None:
        try:
            parts = urlsplit(url)
            is_valid = parts.hostname and parts.port != 0 and "@" not in parts.netloc and not parts.query
        except ValueError:
            is_valid = False
        if not is_valid:
            raise InputError("the server's URL must look like http://HOST:PORT. Give a token as `token=`")
        token = (token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise InputError("the token may hold only printable ASCII characters")
        self._url = url.rstrip("/").removesuffix("/v1/score").removesuffix("/v1")
        self._token, self._patience = token, patience
        self._rewards = json.dumps(chosen or None)

    def can_send(self, value: Any) -> bool:
        try:
            return bool(_ENCODER.encode(value))
        except (TypeError, ValueError):
            return False

    def prepare(self, samples: Sequence[Sample]) -> list[_JsonGroup]:
        groups: list[_JsonGroup] = []
        for index, sample in enumerate(samples):
            if not isinstance(sample, Sample):
                raise InputError(f"sample {index}: expected a Sample, not {sample!r:.60}")
            if not (index and sample.prompt and sample.prompt == samples[index - 1].prompt):
                groups.append(_JsonGroup(index, []))
            try:
                # A row of an archive has each field of a Sample under its own name, so `extra` cannot clash with one.
                groups[-1].rows.append(_ENCODER.encode({"archive_format": 1, **sample_kwargs(sample)}))
            except (TypeError, ValueError, RecursionError) as error:
                raise InputError(f"sample {index}: {error}") from None
        return groups

    async def serve(self, on_ready: Callable[[ScoreAll[list[_JsonGroup]]], None]) -> None:
        self._free_requests = asyncio.Semaphore(_MAX_OPEN_REQUESTS)
        self._server = Replica(f"{self._url}/v1")
        self._is_outage_logged = False
        async with Transport(None, None, api_key=self._token, max_reply_bytes=_MAX_REPLY_BYTES) as self._transport:
            on_ready(self._score_all)
            await asyncio.Future()

    async def _score_all(self, groups: list[_JsonGroup]) -> list[Score]:
        if not groups:
            return []
        call = _HttpCall([None] * sum(len(group.rows) for group in groups))
        requests = list(_split_into_requests(groups))
        unsent = iter(requests)

        async def keep_posting() -> None:
            for request in unsent:
                await self._score_request(call, request)

        posting = gather_or_cancel(*(keep_posting() for _ in requests[:_REQUESTS_PER_CALL]))
        await race(posting, self._until_patience_ends(call))
        error = f"gave up after {self._patience:g} s without a score ({call.trouble or f'{self._url} is silent'})"
        return [score or Score("failed", None, {}, {}, error) for score in call.scores]

    async def _score_request(self, call: _HttpCall, groups: list[_JsonGroup]) -> None:
        """Put the groups' scores into `call`. They stay out if the request keeps failing for `patience` seconds."""
        start, rows = groups[0].start, [row for group in groups for row in group.rows]
        body = f'{{"rewards":{self._rewards},"samples":[{",".join(rows)}]}}'.encode()
        if (response := await self._post_until_answered(call, HttpRequest("POST", "/v1/score", body))) is None:
            return
        status, answer = response.status, json_object(response.body) or {}
        if status == 200 and len(lines := answer.get("scores", ())) == len(rows):
            call.scores[start : start + len(rows)] = [Score(*map(line.get, _SCORE_FIELDS)) for line in lines]
        elif status == 413 and len(groups) > 1:
            await self._score_request(call, groups[: len(groups) // 2])
            await self._score_request(call, groups[len(groups) // 2 :])
        elif isinstance(row := answer.get("row"), int):
            raise InputError(printable(answer["error"]).replace(f"samples[{row}]", f"sample {start + row}", 1))
        else:
            cause = answer.get("error", "the answer is not from `rewardstream serve`")
            raise InputError(printable(f"{self._url} answers {status}: {cause}"))

    async def _post_until_answered(self, call: _HttpCall, request: HttpRequest) -> HttpResponse | None:
        """Return the first response that sending again would not change, or None after failing for `patience`."""
        policy, failing_since = RetryPolicy(), None
        while failing_since is None or time.monotonic() - failing_since <= self._patience:
            await asyncio.sleep(self._server.backoff_until - time.monotonic())
            async with self._free_requests:
                response = await self._transport.exchange(self._server, request)
            is_final = await policy.decide(response) is not RetryDecision.RETRY
            if is_final or (response and response.status == 429):  # A team at its limit waits in a queue that moves.
                call.last_sign, failing_since, self._is_outage_logged = time.monotonic(), None, False
                if is_final:
                    return response
            else:
                failing_since = failing_since or time.monotonic()
                self._note_outage(call)
        return None

    def _note_outage(self, call: _HttpCall) -> None:
        """Log the start of an outage, so that a wrong address shows long before the patience ends."""
        call.trouble = printable(self._server.last_error)
        if not self._is_outage_logged:
            self._is_outage_logged = True
            log.warning("%s. Trying again for up to %g s", call.trouble, self._patience)

    async def _until_patience_ends(self, call: _HttpCall) -> None:
        """Return when the server has been silent or unhealthy for `patience` seconds.

        A request may rightly stay open for much longer, in a queue that moves. So the server's health is asked for.
        """
        while time.monotonic() - call.last_sign < self._patience:
            await asyncio.sleep(self._patience / 4)
            with contextlib.suppress(TimeoutError):
                response = await self._transport.ask_once(self._server.url, _HEALTH, self._patience / 4)
                if response and response.status < 500:
                    call.last_sign = time.monotonic()
                elif response:
                    call.trouble = printable(f"{self._url}/health {self._transport.describe(response)}")


def _split_into_requests(groups: list[_JsonGroup]) -> Iterator[list[_JsonGroup]]:
    request, samples, size = [], 0, 0
    for group in groups:
        request.append(group)
        samples, size = samples + len(group.rows), size + sum(map(len, group.rows))
        if samples >= _REQUEST_SAMPLES or size >= _REQUEST_BYTES:
            yield request
            request, samples, size = [], 0, 0
    if request:
        yield request
