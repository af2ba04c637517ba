"""`rewardstream serve`: starts the HTTP API in front of the reward workers, and stops it without losing a request."""

import asyncio
import logging
import os
import socket
from contextlib import AsyncExitStack

from aiohttp import web
from aiohttp.http import HttpProcessingError

from infra.addresses import is_loopback
from infra.errors import InputError
from infra.processes import tune_for_many_messages
from infra.settings.config import Config
from infra.settings.schema import ENV_PREFIX
from infra.streams.broker import Broker
from infra.tasks import StopSignal, race
from producers.clients.submit import Submitter
from rewardstream.configs import for_scoring_only
from rewardstream.launcher.console import show
from rewardstream.scoring.session import default_workers, patience_for, with_workers
from rewardstream.server.access import TeamTokens
from rewardstream.server.routes import ScoringApi

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 30.0
_BACKLOG = 4096  # All of a trainer's rollouts may end, and connect, at the same moment.


async def serve_scoring(config: Config, host: str, port: int, stop: StopSignal) -> None:
    """Serve until `stop` is set. Without a `redis.url`, a Redis and reward workers are started too."""
    config, host = for_scoring_only(config), host.strip("[]")
    if not config.redis.url:
        config.require("rewards")
    if not is_loopback(host) and not config.settings.serve.tokens:
        raise InputError(
            f"--host {host}: other machines could reach the server, so it needs a token for each team. "
            f"Set serve.tokens, for example with the variable {ENV_PREFIX}SERVE__TOKENS__MYTEAM"
        )
    is_serving = False

    async def serve(broker: Broker) -> None:
        nonlocal is_serving
        is_serving = True
        await _serve_teams(config, broker, listener, stop)

    async def stop_while_starting() -> None:
        await stop.wait()
        if is_serving:
            await stop.urgent.wait()

    with _listen(host, port) as listener:
        serving = with_workers(_hide_tokens(config), serve, show, workers=default_workers())
        await race(serving, stop_while_starting())


async def _serve_teams(config: Config, broker: Broker, listener: socket.socket, stop: StopSignal) -> None:
    tokens = TeamTokens(config.settings.serve)
    async with AsyncExitStack() as stack:
        submitters = {}
        for team in tokens.teams:
            # A submitter keeps a connection blocked on its replies, so many teams would use up one shared pool.
            own_broker = await stack.enter_async_context(Broker(broker.url, config.run, broker.lease))
            submitters[team] = Submitter(own_broker, patience_for(config, config.settings.serve.patience), team)
            stack.push_async_callback(submitters[team].close)
        application = ScoringApi(config, broker, tokens, submitters).application()
        serving = _serve_http(application, listener, tokens, stop)
        await race(serving, *(each.serve() for each in submitters.values()))


async def _serve_http(
    application: web.Application, listener: socket.socket, tokens: TeamTokens, stop: asyncio.Event
) -> None:
    """Serve until `stop` is set. Then take no new request, and give the open requests time to finish."""
    log.addFilter(_is_not_about_malformed_http)
    # aiohttp waits for its time-out twice before it cancels a handler.
    runner = web.AppRunner(
        application, handler_cancellation=True, access_log=None, logger=log, shutdown_timeout=_DRAIN_SECONDS / 2
    )
    await runner.setup()
    await web.SockSite(runner, listener, backlog=_BACKLOG).start()
    tune_for_many_messages()
    host, port = listener.getsockname()[:2]
    show(f"Scoring at http://{f'[{host}]' if ':' in host else host}:{port}/v1/score")
    show(tokens.describe())
    await stop.wait()
    await runner.cleanup()


def _listen(host: str, port: int) -> socket.socket:
    """Take the port before the rewards load, so that a mistake shows at once."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}. Choose another --host or --port") from error


def _hide_tokens(config: Config) -> Config:
    """Take the tokens out of the environment, and return the config without them, for the workers that we start."""
    for variable in [name for name in os.environ if name.upper().startswith(f"{ENV_PREFIX}SERVE")]:
        del os.environ[variable]
    return config.changed(serve=config.settings.serve.model_copy(update={"tokens": {}}))


def _is_not_about_malformed_http(record: logging.LogRecord) -> bool:
    """aiohttp would log the line of a request that it cannot parse, and that line may hold a token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))
