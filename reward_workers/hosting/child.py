"""The child process in which one reward runs, on the main thread. Its argument is its socket's descriptor."""

import asyncio
import contextlib
import os
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any

from infra.messages.values import pack, unpacker
from reward_workers.hosting.host import Host

_GATHER_SECONDS = 0.002


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv.pop()))
    channel.set_inheritable(False)
    with contextlib.suppress(OSError):  # when Linux runs out of memory, let it kill us and not the worker
        Path("/proc/self/oom_score_adj").write_text("1000")
    replies = _Replies(channel)
    host, messages = Host(replies.send), unpacker(max_buffer_size=0)

    def receive() -> None:
        if not (data := channel.recv(2**16)):
            os._exit(0)
        messages.feed(data)
        for message in messages:
            host.handle(*message)

    async def serve_async() -> None:
        replies.loop = asyncio.get_running_loop()
        replies.loop.add_reader(channel, receive)
        await host.time_out_forever()

    while not (hasattr(host, "reward") and host.reward.is_async):
        receive()
    asyncio.run(serve_async())


class _Replies:
    """A sync reward's results go at once, so that the worker knows which call hangs. Quick async ones go together."""

    def __init__(self, channel: socket.socket) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self._channel, self._writing = channel, threading.Lock()
        self._waiting: list[bytes] = []
        self._last_sent = 0.0

    def send(self, message: list[Any]) -> None:
        """Only results are sure to come from the main thread."""
        with self._writing:
            self._waiting.append(pack(message))
        if not self.loop or message[0] != "results" or time.monotonic() - self._last_sent > _GATHER_SECONDS:
            self._flush()
        elif len(self._waiting) == 1:
            self.loop.call_soon(self._flush)

    def _flush(self) -> None:
        with self._writing:
            if self._waiting:
                self._channel.sendall(b"".join(self._waiting))
            self._waiting, self._last_sent = [], time.monotonic()


if __name__ == "__main__":
    main()
