"""The worker's two ways to reach a host: in a child process, or in its own for debugging."""

import asyncio
import contextlib
import socket
import sys
from typing import Any, Protocol, cast

import psutil

from infra.messages.values import pack, unpack, unpacker
from infra.processes import describe_exit, kill_group, python_module, spawn
from reward_workers.hosting.host import Host

_MEMORY_CHECK_SECONDS = 0.1


class Channel(Protocol):
    def send(self, message: list[Any]) -> None: ...

    async def receive(self, rest: float = 0) -> list[Any]:
        """The next messages, or none when the host has gone. It first lets them gather for `rest` seconds."""

    async def close(self) -> str:
        """End the host if it lives, and finish the sentence "its process …"."""


class ChildChannel:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        streams: tuple[asyncio.StreamReader, asyncio.StreamWriter],
        memory_mb: int | None,
    ) -> None:
        self._process, (self._reader, self._writer) = process, streams
        self._messages = unpacker(max_buffer_size=0)
        self._ending: str | None = None
        self._watch = asyncio.create_task(self._watch_memory(memory_mb)) if memory_mb else None

    @classmethod
    async def start(cls, memory_mb: int | None) -> "ChildChannel":
        ours, theirs = socket.socketpair()
        with theirs:
            command = [*python_module("reward_workers.hosting.child"), str(theirs.fileno())]
            # What a reward prints goes to standard error, since standard output is for results.
            process = await spawn(command, pass_fds=[theirs.fileno()], stdout=sys.__stderr__)
        return cls(process, await asyncio.open_connection(sock=ours), memory_mb)

    def send(self, message: list[Any]) -> None:
        if not self._writer.is_closing():  # its death is about to be noticed
            self._writer.write(pack(message))

    async def receive(self, rest: float = 0) -> list[Any]:
        if rest:
            transport = cast(asyncio.Transport, self._writer.transport)
            transport.pause_reading()
            await asyncio.sleep(rest)
            transport.resume_reading()
        with contextlib.suppress(ConnectionError):
            while data := await self._reader.read(2**20):
                self._messages.feed(data)
                if messages := list(self._messages):
                    return messages
        return []

    async def close(self) -> str:
        if self._watch:
            self._watch.cancel()
        if self._process.returncode is None:
            kill_group(self._process)
        self._writer.close()
        status = await self._process.wait()
        return self._ending or describe_exit(status)

    async def _watch_memory(self, limit_mb: int) -> None:
        """A limit on address space would break libraries that reserve much and use little, as CUDA does."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._process.pid)
            while process.memory_info().rss <= limit_mb * 2**20:
                await asyncio.sleep(_MEMORY_CHECK_SECONDS)
            self._ending = f"used more than {limit_mb} MB of memory, the reward's memory_mb"
            kill_group(self._process)


class InlineChannel:
    """Nothing is isolated, and nothing times out."""

    def __init__(self) -> None:
        self._replies: asyncio.Queue[Any] = asyncio.Queue()
        self._loop, self._host = asyncio.get_running_loop(), Host(self._reply)

    def _reply(self, message: list[Any]) -> None:
        self._loop.call_soon_threadsafe(self._replies.put_nowait, unpack(pack(message)))

    def send(self, message: list[Any]) -> None:
        self._loop.call_soon(self._host.handle, *unpack(pack(message)))

    async def receive(self, rest: float = 0) -> list[Any]:
        return [await self._replies.get()]

    async def close(self) -> str:
        return "is the worker's own"
