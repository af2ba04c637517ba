"""The child process in which one reward runs, on the main thread. Its argument is its socket's descriptor."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from infra.messages.values import pack, unpacker
from reward_workers.hosting.host import Host


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv.pop()))
    channel.set_inheritable(False)
    with contextlib.suppress(OSError):  # when Linux runs out of memory, let it kill us and not the worker
        Path("/proc/self/oom_score_adj").write_text("1000")
    # However this process ends, the shell's input closes, and it kills what the reward has started.
    _sweeper = subprocess.Popen(["/bin/sh", "-c", "read _; kill -KILL 0"], stdin=subprocess.PIPE)
    writing = threading.Lock()

    def reply(message: list[Any]) -> None:
        with writing:
            channel.sendall(pack(message))

    host = Host(reply)
    messages = unpacker(file_like=channel.makefile("rb", buffering=0), max_buffer_size=0)
    for message in messages:
        host.handle(*message)
        if hasattr(host, "reward") and host.reward.is_async:
            asyncio.run(_serve_async(host, messages))


async def _serve_async(host: Host, messages: Iterable[Any]) -> None:
    loop = asyncio.get_running_loop()

    def read() -> None:
        for message in messages:
            loop.call_soon_threadsafe(host.handle, *message)
        os._exit(0)

    threading.Thread(target=read, daemon=True).start()
    await host.time_out_forever()


if __name__ == "__main__":
    main()
