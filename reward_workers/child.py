"""The child process in which one reward runs, on the main thread.

It speaks msgpack on the socket whose descriptor is its argument. It reads the reward's settings and answers with
what it loaded. Then it reads lists of `[number, sample]`, and answers each sample as soon as it is done, with
`[number, seconds, result]`. So when it hangs or dies, the parent knows on which sample.
"""

import asyncio
import socket
import sys
import time
from typing import Any

from infra.errors import InputError
from infra.messages.sample import Sample
from infra.messages.values import pack, unpack, unpacker
from reward_workers.results import Result, from_exception, from_return
from reward_workers.styles import Reward, load_reward

_TICK_SECONDS = 0.1


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv.pop()))
    channel.set_inheritable(False)
    messages = unpacker(file_like=channel.makefile("rb", buffering=0), max_buffer_size=0)
    settings = next(messages)
    try:
        reward = load_reward(settings["use"], settings["kwargs"], settings["search"])
    except InputError as error:
        channel.sendall(pack({"error": str(error)}))
        return
    channel.sendall(pack({"is_async": reward.is_async, "digest": reward.digest}))
    if reward.is_async:
        asyncio.run(_AsyncServer(reward, channel, settings["timeout"]).serve())
        return
    for calls in messages:
        for number, sample in calls:
            start = time.perf_counter()
            try:
                result = from_return(reward.call(Sample(**unpack(sample))))
            except BaseException as error:  # sys.exit too
                result = from_exception(error)
            channel.sendall(pack([number, time.perf_counter() - start, result]))


class _AsyncServer:
    """Runs all the calls that it is sent at once, each within its own time-out."""

    def __init__(self, reward: Reward, channel: socket.socket, timeout: float) -> None:
        self._reward, self._channel, self._timeout = reward, channel, timeout
        self._running: dict[int, tuple[float, asyncio.Task[None]]] = {}
        # Seconds in which the event loop was free. While one call blocks it, the others' time stands still.
        self._clock = 0.0

    async def serve(self) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._channel)
        watch = asyncio.create_task(self._time_out_forever())
        messages = unpacker(max_buffer_size=0)
        while data := await reader.read(2**20):
            messages.feed(data)
            for calls in messages:
                for number, sample in calls:
                    self._running[number] = self._clock, asyncio.create_task(self._call(number, sample))
        watch.cancel()

    async def _call(self, number: int, sample: Any) -> None:
        try:
            result = from_return(await self._reward.call(Sample(**unpack(sample))))
        except BaseException as error:
            result = from_exception(error)
        self._answer(number, result)

    async def _time_out_forever(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._clock += _TICK_SECONDS
            for number, (start, task) in list(self._running.items()):
                if self._clock - start > self._timeout + _TICK_SECONDS:
                    self._answer(number, Result(error=f"timed out after {self._timeout:g} s"))
                    task.cancel()

    def _answer(self, number: int, result: Result) -> None:
        if call := self._running.pop(number, None):
            self._writer.write(pack([number, self._clock - call[0], result]))


if __name__ == "__main__":
    main()
