"""The embedded Redis: a server of the user's own on a Unix socket, for when the config names none."""

import asyncio
import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from urllib.parse import quote

from infra.errors import InputError, RunError
from infra.output import OutputFolder
from infra.processes import python_module
from infra.settings.config import Config
from infra.streams.broker import Broker
from infra.tasks import race
from rewardstream.launcher.supervisor import Supervisor

_SOCKET_LINK = "socket"
_CONNECT_SECONDS = 10


def find_redis(config: Config) -> str:
    """The URL of the config's server, or of the embedded one of a `rewardstream run` that is under way."""
    if config.redis.url:
        return config.redis.url.get_secret_value()
    link = OutputFolder(config.output).redis / _SOCKET_LINK
    if not _accepts(link.resolve()):
        raise InputError(
            "redis.url is not set, and no `rewardstream run` is under way for this config. "
            "Name a server, as in redis.url=redis://localhost:6379"
        )
    return _url(link.resolve())


@asynccontextmanager
async def connected(
    config: Config, folder: Path | None, show: Callable[[str], None]
) -> AsyncIterator[tuple[Broker, Supervisor]]:
    """Connect to the config's server, or else start one. The supervisor tells if that one dies.

    With a `folder`, the server keeps its data there, and `find_redis` finds it.
    """
    async with AsyncExitStack() as stack:
        if config.redis.url:
            url, server = config.redis.url.get_secret_value(), Supervisor(show)
        else:
            url, server = await stack.enter_async_context(_embedded(folder, show))
        broker = await stack.enter_async_context(Broker(url, config.run, config.redis.lease))
        if config.redis.url:
            try:
                await asyncio.wait_for(broker.call("PING"), _CONNECT_SECONDS)
            except TimeoutError:
                raise InputError(f"redis.url: no answer from {broker.address} in {_CONNECT_SECONDS} s") from None
        yield broker, server


@asynccontextmanager
async def connected_to_run(config: Config, show: Callable[[str], None]) -> AsyncIterator[Broker]:
    """Connect to the run's Redis. If that is an embedded one which has stopped, start it on its data for the while."""
    folder = OutputFolder(config.output).redis
    if not config.redis.url and (_accepts((folder / _SOCKET_LINK).resolve()) or not folder.exists()):
        async with Broker(find_redis(config), config.run) as broker:
            yield broker
    else:
        async with connected(config, folder, show) as (broker, _):
            yield broker


@asynccontextmanager
async def _embedded(folder: Path | None, show: Callable[[str], None]) -> AsyncIterator[tuple[str, Supervisor]]:
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    # A socket's path may have about 100 bytes, so it cannot be in the output folder. Only the user can enter this one.
    with (
        tempfile.TemporaryDirectory(prefix="rewardstream-") as private,
        _claimed(folder, Path(private, "redis")) as path,
    ):
        if program:
            command = [program, "--port", "0", "--unixsocket", str(path), "--unixsocketperm", "700", "--save", ""]
            command += ["--dir", str(folder or private), "--appendonly", "yes" if folder else "no"]
            command += ["--logfile", "redis.log"]
        else:
            kept = ", and keeps only the checkpoints and the journal across a crash" if folder else ""
            show(f"No redis-server or valkey-server on PATH: using fakeredis, which is slower{kept}.")
            command = [*python_module("rewardstream.launcher.fake_server"), str(path)]
        async with Supervisor(show) as supervisor:
            supervisor.start(Path(program or "fakeredis server").name, command, os.environ)
            try:
                await race(_until_it_answers(path), supervisor.failure())
            except RunError as error:
                logfile = Path(folder or private, "redis.log")
                last = logfile.read_text(errors="replace").splitlines()[-1:] if logfile.exists() else []
                raise RunError(": ".join([str(error), *last])) from error
            yield _url(path), supervisor


@contextmanager
def _claimed(folder: Path | None, path: Path) -> Iterator[Path]:
    """Lock the folder against a second server, and link to the socket from there."""
    if folder is None:
        yield path
        return
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"output: cannot create {folder}: {error.strerror}") from error
    link = folder / _SOCKET_LINK
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another `rewardstream run` is at work in {folder.parent}") from None
        link.unlink(missing_ok=True)
        link.symlink_to(path)
        try:
            yield path
        finally:
            link.unlink(missing_ok=True)


async def _until_it_answers(path: Path) -> None:
    """It accepts connections while it still loads its data."""
    while not _accepts(path):
        await asyncio.sleep(0.01)
    async with Broker(_url(path), "") as broker:
        await broker.call("PING")


def _accepts(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return path.is_socket() and probe.connect_ex(str(path)) == 0


def _url(path: Path) -> str:
    return f"unix://{quote(str(path))}"
