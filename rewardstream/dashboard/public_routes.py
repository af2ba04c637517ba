"""The routes for other programs: `/metrics` for Prometheus, and the JSON under `/api/` about the first run."""

import asyncio
import contextlib
from collections.abc import Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from aiohttp import web

from infra.archive_values import with_large_values
from infra.output import paths_by_step
from rewardstream.dashboard.index.snapshot import IndexSnapshot
from rewardstream.dashboard.prometheus import RunGauges, exposition
from rewardstream.dashboard.stored.samples import lines_with_offsets, parse_json
from rewardstream.dashboard.views.failures import list_failures
from rewardstream.dashboard.views.shadow import pool_totals
from rewardstream.dashboard.watched_run import WatchedRun
from trainer.checkpoints.run_record import recorded_id
from trainer.reporting.metrics_file import read_metrics

_GROUPS_PER_PAGE = 50
_SHARE_OF_A_SCRAPE = 0.6
_LATEST_PAIRS = """
    SELECT real_reward, reward FROM shadow WHERE pool = $pool AND reward IS NOT NULL AND real_reward IS NOT NULL
    ORDER BY in_shadow DESC LIMIT 1000
"""


class PublicRoutes:
    """The routes whose form stays the same from release to release."""

    def __init__(self, runs: Sequence[WatchedRun]) -> None:
        self._runs, self._first = runs, runs[0]
        self._folders = {"train": self._first.output.archive, "eval": self._first.output.evaluations}

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/metrics", self._prometheus),
            web.get("/api/state", self._state),
            web.get("/api/groups", self._groups),
            web.get("/api/trouble", self._trouble),
        ]

    async def _prometheus(self, request: web.Request) -> web.Response:
        """Send the gauges before the scrape times out, so that a Redis that hangs shows as that, and not as a gap."""
        patience = None
        with contextlib.suppress(KeyError, ValueError):
            patience = float(request.headers["X-Prometheus-Scrape-Timeout-Seconds"]) * _SHARE_OF_A_SCRAPE

        async def gauges(run: WatchedRun) -> RunGauges:
            latest = (await asyncio.to_thread(run.metrics.catch_up)).latest
            return RunGauges(run.name, await run.status(patience), latest)

        body = exposition(await asyncio.gather(*map(gauges, self._runs)))
        return web.Response(body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def _state(self, request: web.Request) -> web.Response:
        """Send the status, and the metrics after the first `since` lines. After a fresh start, send all metrics."""

        def from_the_folder() -> dict[str, Any]:
            run_id = recorded_id(self._first.output)
            since = _integer(request, "since") if request.query.get("id") == run_id else 0
            steps = {kind: sorted(step for step, _ in paths_by_step(folder)) for kind, folder in self._folders.items()}
            return {"id": run_id, "since": since, "lines": read_metrics(self._first.output)[0][since:], "steps": steps}

        return web.json_response(await asyncio.to_thread(from_the_folder) | {"status": await self._first.status()})

    async def _groups(self, request: web.Request) -> web.Response:
        step, start = _integer(request, "step"), _integer(request, "start")
        try:
            path = self._folders[request.query.get("kind", "")] / f"{step:06d}.jsonl"
            return web.json_response(await asyncio.to_thread(_page_of_groups, path, start))
        except (KeyError, FileNotFoundError):
            raise web.HTTPNotFound from None

    async def _trouble(self, _: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(_failures_and_shadows, await self._first.index(complete=True)))


def _page_of_groups(path: Path, start: int) -> dict[str, Any]:
    """Return the archive's lines for one page of groups, and the `start` of the next page."""
    with path.open("rb") as file:
        groups = groupby((parse_json(line) for _, line in lines_with_offsets(file)), lambda line: line["group"])
        page = [list(group) for _, group in islice(groups, start, start + _GROUPS_PER_PAGE + 1)]
    whole = [[with_large_values(line, path.parent) for line in group] for group in page[:_GROUPS_PER_PAGE]]
    return {"groups": whole, "next": start + _GROUPS_PER_PAGE if page[_GROUPS_PER_PAGE:] else None}


def _failures_and_shadows(index: IndexSnapshot) -> dict[str, Any]:
    causes = [cause for cause in index.remembered(list_failures) if cause["outcome"] == "failed" and not cause["pool"]]
    shadows = []
    for pool, totals in index.remembered(pool_totals).items():
        pairs = [[row["real_reward"], row["reward"]] for row in reversed(index.rows(_LATEST_PAIRS, {"pool": pool}))]
        shadows.append({"pool": pool, "pairs": pairs, "correlation": totals["correlation"]})
    failures = [cause["example"] | {"format": 1, "step": cause["last"], "count": cause["count"]} for cause in causes]
    return {"failures": failures, "shadows": shadows}


def _integer(request: web.Request, name: str) -> int:
    if not (text := request.query.get(name, "0")).isdecimal() or len(text) > 12:
        raise web.HTTPBadRequest(text=f"{name} must be a whole number")
    return int(text)
