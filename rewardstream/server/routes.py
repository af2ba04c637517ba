"""The routes of the HTTP API. A request keeps its state only while it is open, so any server can take the next one."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError

from infra.coordination.heartbeat import SCORING, live_workers
from infra.settings.config import Config
from infra.streams.broker import Broker
from producers.clients.submit import Submitter
from rewardstream.server.access import TeamTokens
from rewardstream.server.allowance import MAX_TEAM_BYTES, Allowance, Reservation
from rewardstream.server.body import ScoreRequest, parse_body
from rewardstream.server.metrics import HUNG_UP, ServerMetrics
from rewardstream.server.openapi import describe_api
from rewardstream.server.refusals import RefusedRequest

_HEALTH_SECONDS = 2.0
_LARGE_BODY = 2**20  # A larger body is parsed on a thread, so that other teams' requests go on meanwhile.


@dataclass
class _Team:
    """What one team has in this server. Its submitter is its own, so it never waits for room behind another team."""

    name: str
    submitter: Submitter
    samples: Allowance
    body_bytes: Allowance = field(default_factory=lambda: Allowance(MAX_TEAM_BYTES, "bytes"))


class ScoringApi:
    """The handlers of the HTTP API. `submitters` has a running submitter for each team."""

    def __init__(self, config: Config, broker: Broker, tokens: TeamTokens, submitters: Mapping[str, Submitter]) -> None:
        settings = config.settings.serve
        pools = [pool for pool in config.pools if not pool.shadow]
        self._broker, self._tokens = broker, tokens
        self._pools = [pool.name for pool in pools]
        self._rewards = [name for pool in pools for name in pool.rewards]
        self._description = describe_api(self._rewards, settings)
        self._metrics = ServerMetrics()
        self._teams: dict[str, _Team] = {}
        for name, submitter in submitters.items():
            team = self._teams[name] = _Team(name, submitter, Allowance(settings.max_samples, "samples"))
            self._metrics.add_team(name, team.samples)

    def application(self) -> web.Application:
        application = web.Application(middlewares=[_errors_as_json])
        application.router.add_post("/v1/score", self._score)
        application.router.add_get("/health", self._health)
        application.router.add_get("/metrics", self._prometheus)
        application.router.add_get("/openapi.json", self._openapi)
        return application

    async def _score(self, request: web.Request) -> web.Response:
        """Answer a request to score, and count it. aiohttp cancels this handler when the caller hangs up."""
        team, code, began = "", 500, time.monotonic()
        try:
            team = self._tokens.team_of(request)
            response = await self._score_for(self._teams[team], request)
            code = response.status
            return response
        except RefusedRequest as refusal:
            code = refusal.status
            return refusal.response()
        except asyncio.CancelledError:
            code = HUNG_UP
            raise
        finally:
            self._metrics.count_request(team, code, time.monotonic() - began)

    async def _score_for(self, team: _Team, request: web.Request) -> web.Response:
        team.samples.check_room(1)  # A team that is at its limit costs no reading and no parsing.
        with team.body_bytes.reserve() as held_bytes, team.samples.reserve() as held_samples:
            asked = await self._parse(await _read_body(request, held_bytes), team)
            held_samples.grow_to(len(asked.samples))
            scores = team.submitter.score(asked.samples, lambda label: label.group, asked.rewards)
            lines = [{"id": label.id, **score.report()} async for label, score in scores]
        self._metrics.count_samples(team.name, (line["status"] for line in lines))
        return web.json_response({"scores": lines})

    async def _parse(self, body: bytes, team: _Team) -> ScoreRequest:
        parse = partial(parse_body, body, self._rewards, team.samples.check_size)
        return await asyncio.to_thread(parse) if len(body) > _LARGE_BODY else parse()

    async def _health(self, _: web.Request) -> web.Response:
        """Say whether Redis answers, and how many live workers each pool has.

        A pool without workers leaves the server healthy: its requests queue, and the queue makes an autoscaler act.
        """
        try:
            async with asyncio.timeout(_HEALTH_SECONDS):
                reports = await live_workers(self._broker)
        except TimeoutError:
            return web.json_response({"error": "Redis does not answer"}, status=503)
        workers = dict.fromkeys(self._pools, 0) | Counter(report.pool for report in reports if report.stage == SCORING)
        return web.json_response({"status": "ok", "workers": workers})

    async def _prometheus(self, _: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=self._metrics.exposition(), headers=headers)

    async def _openapi(self, _: web.Request) -> web.Response:
        return web.json_response(self._description)


async def _read_body(request: web.Request, held: Reservation) -> bytes:
    """Return the body. Its bytes count as they arrive, since a chunked or compressed body declares fewer or none."""
    held.grow_to(request.content_length or 0)
    chunks, size = [], 0
    try:
        async for chunk in request.content.iter_any():
            size += len(chunk)
            held.grow_to(size)
            chunks.append(chunk)
    except (web.RequestPayloadError, HttpProcessingError):
        raise RefusedRequest(400, "the body does not match its Content-Encoding or Transfer-Encoding") from None
    return b"".join(chunks)


@web.middleware
async def _errors_as_json(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    """Answer a wrong path or method in the form of the other errors."""
    try:
        return await handler(request)
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
        message = "the routes are POST /v1/score, and GET /health, /metrics and /openapi.json"
        allowed = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
        return RefusedRequest(error.status, message, headers=allowed).response()
