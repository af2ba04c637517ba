"""The routes from which the page gets its data. They are the page's own, and may change with it."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any, TypeVar

from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from infra.errors import InputError
from rewardstream.dashboard.index.snapshot import IndexSnapshot, NotFound
from rewardstream.dashboard.views.contents import list_batches, list_choices
from rewardstream.dashboard.views.conversations import show_sample
from rewardstream.dashboard.views.failures import causes_in, list_failures
from rewardstream.dashboard.views.filters import SampleFilter
from rewardstream.dashboard.views.groups import list_groups, show_group
from rewardstream.dashboard.views.prompts import show_prompt
from rewardstream.dashboard.views.samples import list_parted, list_samples
from rewardstream.dashboard.views.settings import list_offline_evaluations, show_settings
from rewardstream.dashboard.views.shadow import show_pool
from rewardstream.dashboard.views.tokens import show_tokens
from rewardstream.dashboard.watched_run import WatchedRun

Model = TypeVar("Model", bound=BaseModel)


class _Query(BaseModel):
    """The parameters of the routes, apart from those of a list of samples."""

    batch: str = ""
    group: str = ""
    id: str = ""
    key: str = ""
    pool: str = ""
    differ: bool = False
    page: Annotated[int, Field(ge=1)] | None = None
    offset: Annotated[int, Field(ge=0, lt=2**62)] = 0


_VIEWS: dict[str, Callable[[IndexSnapshot, _Query], Any]] = {
    "batches": lambda index, _: list_batches(index),
    "choices": lambda index, _: index.remembered(list_choices),
    "groups": lambda index, query: list_groups(index, query.batch, query.differ, query.page, query.group),
    "group": lambda index, query: show_group(index, query.batch, query.group),
    "sample": lambda index, query: show_sample(index, query.id, query.batch or None),
    "tokens": lambda index, query: show_tokens(index, query.batch, query.id),
    "prompt": lambda index, query: show_prompt(index, query.key),
    "shadow": lambda index, query: show_pool(index, query.pool),
}


class PageRoutes:
    """The routes under `/page/`. The parameter `run` names a run, by default the first."""

    def __init__(self, runs: Sequence[WatchedRun]) -> None:
        self._runs = {run.name: run for run in runs}

    def routes(self) -> list[web.RouteDef]:
        handlers: dict[str, Callable[[web.Request], Awaitable[web.Response]]] = {
            "runs": self._summaries,
            "metrics": self._metrics,
            "settings": self._settings,
            "samples": self._samples,
            "parted": self._parted,
            "failures": self._failures,
            f"{{view:{'|'.join(_VIEWS)}}}": self._view,
        }
        return [web.get(f"/page/{path}", handler) for path, handler in handlers.items()]

    async def _summaries(self, _: web.Request) -> web.Response:
        summaries = await asyncio.gather(*(run.summary() for run in self._runs.values()))
        return await _json(lambda: summaries)

    async def _metrics(self, request: web.Request) -> web.Response:
        lines = await asyncio.to_thread(self._run(request).metrics.page, _parse(_Query, request).offset)
        return web.Response(body=lines, content_type="text/plain")

    async def _settings(self, request: web.Request) -> web.Response:
        output = self._run(request).output
        return await _json(lambda: show_settings(output) | {"evaluations": list_offline_evaluations(output)})

    async def _samples(self, request: web.Request) -> web.Response:
        wanted, index = _parse(SampleFilter, request), await self._run(request).index()
        return await _json(lambda: list_samples(index, wanted))

    async def _parted(self, request: web.Request) -> web.Response:
        wanted, index = _parse(SampleFilter, request), await self._run(request).index()
        return await _json(lambda: list_parted(index, wanted))

    async def _failures(self, request: web.Request) -> web.Response:
        run = self._run(request)
        index = await run.index()

        def failures() -> dict[str, Any]:
            batch = run.stopped_batch()
            fatal = causes_in(index, batch) if batch else []
            return {"causes": index.remembered(list_failures), "stopped_batch": batch, "fatal_causes": fatal}

        return await _json(failures)

    async def _view(self, request: web.Request) -> web.Response:
        query, index = _parse(_Query, request), await self._run(request).index()
        return await _json(lambda: _VIEWS[request.match_info["view"]](index, query))

    def _run(self, request: web.Request) -> WatchedRun:
        if (name := request.query.get("run") or next(iter(self._runs))) not in self._runs:
            raise NotFound(f"this dashboard has no run named {name}. It has {', '.join(self._runs)}")
        return self._runs[name]


def _parse(model: type[Model], request: web.Request) -> Model:
    try:
        return model.model_validate({name: value for name, value in request.query.items() if value})
    except ValidationError as error:
        raise InputError("{loc[0]}: {msg}".format(**error.errors()[0])) from None


async def _json(compute: Callable[[], Any]) -> web.Response:
    """Compute and encode a reply on a thread. A browser cannot parse NaN or infinity, so they are sent as null."""

    def encoded() -> str:
        value = compute()
        try:
            return json.dumps(value, allow_nan=False)
        except ValueError:
            return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))

    return web.json_response(text=await asyncio.to_thread(encoded))
