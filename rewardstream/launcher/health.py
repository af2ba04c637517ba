"""Health checks of a launched model server, and its restart in colocate mode."""

import asyncio
import contextlib
import signal

from infra.coordination.device_sharing import GENERATE, holding_device
from infra.coordination.lock import locked
from infra.coordination.replica_name import replica_name
from infra.serving.retries import ResponseKind, classify
from infra.settings.config import Config
from infra.streams.broker import Broker
from rewardstream.launcher.supervisor import ChildProgram, Supervisor

_STARTUP_CHECK_SECONDS = 0.5
_RUNNING_CHECK_SECONDS = 2.0
_MAX_FAILED_CHECKS = 5
_SLEEP_REQUEST_SECONDS = 300.0


async def until_it_serves(url: str) -> None:
    """Wait until the server passes a health check."""
    while not await _is_healthy(url):
        await asyncio.sleep(_STARTUP_CHECK_SECONDS)


async def keep_healthy(url: str, started: ChildProgram, supervisor: Supervisor) -> None:
    """Kill a server that keeps failing its health checks, so that the supervisor starts it again.

    vLLM's process may live on without serving when its engine has died.
    """
    while True:
        await until_it_serves(url)
        process = started.process
        failures = 0
        while failures < _MAX_FAILED_CHECKS and started.process is process:
            await asyncio.sleep(_RUNNING_CHECK_SECONDS)
            failures = failures + 1 if await _is_healthy(url) is False else 0
        if started.process is process:
            supervisor.show(
                "\n".join([f"The model server at {url} has stopped serving. It last said:", *started.recent_output])
            )
            started.signal(signal.SIGKILL)


class ColocatedRestart:
    """A guard that lets a replica of the policy restart only while generation has been granted the device.

    A starting replica fills its GPU, so the guard holds the device until the replica is asleep again.
    """

    def __init__(self, url: str, config: Config, broker: Broker) -> None:
        self._url = url
        self._lock_key = broker.keys.replica(replica_name(url, config))
        self._broker = broker
        self._restart_wanted = asyncio.Event()
        self._device_held = asyncio.Event()

    async def wait(self) -> None:
        """Return when the replica may start."""
        self._restart_wanted.set()
        await self._device_held.wait()

    async def serve(self) -> None:
        """Hold the device for each restart. This runs until it is cancelled."""
        while True:
            await self._restart_wanted.wait()
            async with holding_device(self._broker, GENERATE):
                self._device_held.set()
                await until_it_serves(self._url)
                self._restart_wanted.clear()
                self._device_held.clear()
                # The agent workers may have released the device meanwhile. If they have not, they wake the replica.
                async with locked(self._broker, self._lock_key):
                    await _put_to_sleep(self._url)


async def _put_to_sleep(url: str) -> None:
    from infra.serving.transport import HttpRequest, Transport  # aiohttp is slow to import

    async with Transport(api_key_env=None, timeout=None) as transport:
        with contextlib.suppress(TimeoutError):
            await transport.ask_once(url, HttpRequest("POST", "/sleep?level=1"), _SLEEP_REQUEST_SECONDS)


async def _is_healthy(url: str) -> bool | None:
    """Return whether the server serves. The result is None if there is no answer in time, as from a busy server."""
    from infra.serving.transport import CONNECT_SECONDS, HttpRequest, Transport  # aiohttp is slow to import

    # The check ends before a connection would time out, so a server that is too busy to accept is not taken for dead.
    seconds = 0.9 * CONNECT_SECONDS
    async with Transport(api_key_env=None, timeout=None) as transport:
        try:
            return (
                classify(await transport.ask_once(url, HttpRequest("GET", "/health"), seconds)) is ResponseKind.SUCCESS
            )
        except TimeoutError:
            return None
