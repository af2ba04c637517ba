"""The dashboard's web server. Every route is a GET, and changes nothing in a run."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from aiohttp import web

from infra.addresses import is_loopback
from infra.errors import InputError, ReportedError
from rewardstream.dashboard.assets import asset_routes
from rewardstream.dashboard.index.cache import open_cache
from rewardstream.dashboard.index.engine import QueryEngine
from rewardstream.dashboard.index.indexer import Indexer
from rewardstream.dashboard.index.snapshot import NotFound
from rewardstream.dashboard.page_routes import PageRoutes
from rewardstream.dashboard.public_routes import PublicRoutes
from rewardstream.dashboard.sources import read_sources
from rewardstream.dashboard.watched_run import WatchedRun
from rewardstream.launcher.console import show

# Plotly adds its rules to a style element that it has made empty. The hash is that of empty text, and allows no other.
_EMPTY_STYLE = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"
_HEADERS = {
    "Content-Security-Policy": f"default-src 'self'; style-src 'self' {_EMPTY_STYLE}; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_STATUS_OF_ERROR: dict[type[Exception], int] = {NotFound: 404, InputError: 400}


async def serve_dashboard(first: Path, others: Sequence[str], host: str, port: int, stop: asyncio.Event) -> None:
    """Serve the dashboard until `stop` is set. The arguments are configs, output folders, and overrides."""
    sources = read_sources(first, others)
    with open_cache() as (cache, scratch):
        engine = QueryEngine(cache, scratch)
        runs = [WatchedRun(source, Indexer(source.output, cache, engine)) for source in sources]
        runner = web.AppRunner(_application(runs, host), access_log=None)
        await runner.setup()
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise InputError(
                f"cannot listen on {host}, port {port}: {error.strerror}. Choose another --port"
            ) from error
        show(f"The dashboard is at http://{host}:{runner.addresses[0][1]}/")
        await stop.wait()
        for run in runs:
            run.close()


def _application(runs: Sequence[WatchedRun], host: str) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Callable[[web.Request], Awaitable[Any]]) -> web.StreamResponse:
        """Refuse foreign host names on loopback, turn errors into replies, and add the security headers.

        A web page elsewhere could otherwise point a name of its own at loopback, and read the run.
        """
        if is_loopback(host) and not is_loopback(request.url.host or ""):
            raise web.HTTPForbidden(text="Open this page as localhost.")
        try:
            response: web.StreamResponse = await handler(request)
        except (ReportedError, OSError) as error:
            body = str(error).encode(errors="replace")
            response = web.Response(status=_STATUS_OF_ERROR.get(type(error), 500), body=body, content_type="text/plain")
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    application = web.Application(middlewares=[guard])
    application.add_routes([*PublicRoutes(runs).routes(), *PageRoutes(runs).routes(), *asset_routes()])
    return application
