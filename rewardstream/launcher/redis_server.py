"""Connects to Redis. If the config names no server, an embedded one is started on a private Unix socket."""

import asyncio
import fcntl
import os
import re
import shutil
import socket
import subprocess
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
_SERVERS = ("redis-server", "valkey-server")


def find_redis(config: Config) -> str:
    """Return the config's `redis.url`, or else the URL of the embedded Redis of a `rewardstream run` under way."""
    if config.redis.url:
        return config.redis.url.get_secret_value()
    link = OutputFolder(config.output).redis / _SOCKET_LINK
    if not _is_listening(link.resolve()):
        raise InputError(
            "redis.url is not set, and no `rewardstream run` is under way for this config. "
            "Name a server, as in redis.url=redis://localhost:6379"
        )
    return _socket_url(link.resolve())


@asynccontextmanager
async def connected(
    config: Config, folder: Path | None, show: Callable[[str], None]
) -> AsyncIterator[tuple[Broker, Supervisor]]:
    """Connect to the config's Redis, or else start an embedded one.

    Yields the broker, and a supervisor whose `failure` raises if the embedded server dies. With a `folder`, the
    embedded server keeps its data there, and `find_redis` can find it.
    """
    async with AsyncExitStack() as stack:
        if config.redis.url:
            url = config.redis.url.get_secret_value()
            supervisor = Supervisor(show)
        else:
            url, supervisor = await stack.enter_async_context(_embedded_redis(folder, show))
        broker = await stack.enter_async_context(Broker(url, config.run, config.redis.lease))
        if config.redis.url:
            try:
                await asyncio.wait_for(broker.call("PING"), _CONNECT_SECONDS)
            except TimeoutError:
                raise InputError(f"redis.url: no answer from {broker.address} in {_CONNECT_SECONDS} s") from None
        yield broker, supervisor


@asynccontextmanager
async def connected_to_run(config: Config, show: Callable[[str], None]) -> AsyncIterator[Broker]:
    """Connect to a run's Redis. An embedded server that has stopped is started on its data until the block ends."""
    folder = OutputFolder(config.output).redis
    if not config.redis.url and (_is_listening((folder / _SOCKET_LINK).resolve()) or not folder.exists()):
        async with Broker(find_redis(config), config.run) as broker:
            yield broker
    else:
        async with connected(config, folder, show) as (broker, _):
            yield broker


@asynccontextmanager
async def _embedded_redis(folder: Path | None, show: Callable[[str], None]) -> AsyncIterator[tuple[str, Supervisor]]:
    """Run Redis, Valkey or else fakeredis, and yield its URL and its supervisor."""
    program = _usable_server(show)
    # A socket's path may have about 100 bytes, so it cannot be in the output folder. Others cannot enter this folder.
    with (
        tempfile.TemporaryDirectory(prefix="rewardstream-") as private,
        _locked_and_linked(folder, Path(private, "redis")) as path,
    ):
        if program:
            command = [program, "--port", "0", "--unixsocket", str(path), "--unixsocketperm", "700", "--save", ""]
            command += ["--dir", str(folder or private), "--appendonly", "yes" if folder else "no"]
            command += ["--logfile", "redis.log"]
        else:
            kept = ", and keeps only the checkpoints and the journal across a crash" if folder else ""
            show(f"No redis-server or valkey-server on PATH can be used: using fakeredis, which is slower{kept}.")
            command = [*python_module("rewardstream.launcher.fake_server"), str(path)]
        async with Supervisor(show) as supervisor:
            supervisor.start(Path(program or "fakeredis server").name, command, os.environ)
            try:
                await race(_until_it_answers(path), supervisor.failure())
            except RunError as error:
                logfile = Path(folder or private, "redis.log")
                last = logfile.read_text(errors="replace").splitlines()[-1:] if logfile.exists() else []
                raise RunError(": ".join([str(error), *last])) from error
            yield _socket_url(path), supervisor


def _usable_server(show: Callable[[str], None]) -> str | None:
    """Return the first Redis or Valkey on PATH that runs and has version 7 or later, and name those that do not."""
    found = (shutil.which(name, path=folder) for name in _SERVERS for folder in os.get_exec_path())
    for program in dict.fromkeys(str(Path(each).parent.resolve() / Path(each).name) for each in found if each):
        try:
            printed = subprocess.run([program, "--version"], capture_output=True, timeout=_CONNECT_SECONDS).stdout
        except (OSError, subprocess.TimeoutExpired):
            printed = b""
        version = re.search(rb" v=((\d+)[\d.]*)", printed)
        if version and int(version[2]) >= 7:
            return program
        problem = f"has version {version[1].decode()}, and 7 or later is needed" if version else "does not run"
        show(f"{program} is not used, because it {problem}.")
    return None


@contextmanager
def _locked_and_linked(folder: Path | None, path: Path) -> Iterator[Path]:
    """Lock the folder against a second server, and put a link to the socket at `path` into the folder."""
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
    """Wait for an answer to PING. Redis already accepts connections while it loads its data."""
    while not _is_listening(path):
        await asyncio.sleep(0.01)
    async with Broker(_socket_url(path), "") as broker:
        await broker.call("PING")


def _is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return path.is_socket() and probe.connect_ex(str(path)) == 0


def _socket_url(path: Path) -> str:
    return f"unix://{quote(str(path))}"
