"""A Redis with its append-only file, workers as processes, and a driver that stands in for agents and trainer."""

import contextlib
import functools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import hiredis
import redis

from benchmarks.support.processes import COMMAND
from benchmarks.support.workload import MODEL, PROMPT_TOKENS, RESPONSE_TOKENS, latencies, token_ids
from infra.messages.codec import encode
from infra.messages.sample import Sample
from infra.messages.tokens import Tokens
from infra.messages.types import SampleMeta, Trajectory
from infra.streams.keys import Keys

KEYS = Keys("bench")
REWARDS = Path(__file__).with_name("rewards.py")


@functools.cache
def samples(source: str, count: int = 2048) -> list[Sample]:
    from transformers import AutoTokenizer

    tokenizer, ids = AutoTokenizer.from_pretrained(MODEL), token_ids(count)
    prompts, responses = (tokenizer.batch_decode(part) for part in (ids[:, :PROMPT_TOKENS], ids[:, PROMPT_TOKENS:]))
    return [
        Sample(prompt=prompt, response=response, ground_truth="e", data_source=source, extra={"seconds": seconds})
        for prompt, response, seconds in zip(prompts, responses, latencies(count), strict=True)
    ]


@functools.cache
def entries(source: str) -> list[dict[bytes, bytes]]:
    """Returns entries like an agent worker's: the text, and the ids with their mask and log-probabilities."""
    found = []
    for number, (sample, ids) in enumerate(zip(samples(source), token_ids(len(samples(source))).tolist(), strict=True)):
        tokens = Tokens.single_turn(ids[:PROMPT_TOKENS], ids[PROMPT_TOKENS:], [-1.0] * RESPONSE_TOKENS).pack()
        prompt = SampleMeta(id="", kind="train", group=f"train-{number // 8}", number=number // 8, size=8, step=1)
        found.append(encode(Trajectory(meta=prompt.for_sample(number % 8, 0), sample=sample, tokens=tokens)))
    return found


@functools.cache
def _commands(source: str) -> list[bytes]:
    flat = ((item for pair in fields.items() for item in pair) for fields in entries(source))
    return [hiredis.pack_command(("XADD", KEYS.trajectories, "*", *items)) for items in flat]


class Bench:
    """A benchmark's Redis server and reward workers, with methods that measure them."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self.folder, self._stack, self.url = folder, stack, f"unix://{folder}/socket"
        options = ["--port", "0", "--unixsocket", f"{folder}/socket", "--appendonly", "yes", "--save", ""]
        self.server = self.start(["redis-server", "--dir", str(folder), *options])
        self.client: Any = redis.Redis.from_url(self.url, protocol=2, socket_timeout=60)
        while not (folder / "socket").exists():
            time.sleep(0.01)
        self.workers: list[subprocess.Popen[bytes]] = []
        self._last = b"0"

    def start(self, command: Sequence[str]) -> "subprocess.Popen[bytes]":
        process = self._stack.enter_context(
            subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        )
        self._stack.callback(process.kill)
        return process

    def start_ours(self, count: int, function: str = "compute_score", **settings: Any) -> None:
        rewards = {"reward": {"use": f"{REWARDS}:{function}", **settings}}
        (config := self.folder / "config.yaml").write_text(
            json.dumps({"run": "bench", "redis": {"url": self.url}, "rewards": rewards})
        )
        self.workers += [self.start([*COMMAND, "reward-worker", str(config)]) for _ in range(count)]
        while self.client.hlen(KEYS.workers) < len(self.workers):
            time.sleep(0.05)

    def start_server(self) -> str:
        """Starts `rewardstream serve` in front of the workers of `start_ours`, and returns its URL."""
        command = [*COMMAND, "serve", str(self.folder / "config.yaml"), "--port", "0"]
        process = self._stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        self._stack.callback(process.kill)
        assert process.stderr
        return process.stderr.readline().split()[-1]

    def start_floor(self, count: int, *options: str) -> None:
        self.client.xgroup_create(KEYS.trajectories, "floor", "0", mkstream=True)
        command = [sys.executable, "-m", "benchmarks.peers.floor", self.url, *options]
        self.workers += [self.start(command) for _ in range(count)]
        while len(self.client.xinfo_consumers(KEYS.trajectories, "floor")) < count:
            time.sleep(0.05)

    def rate(self, source: str, count: int, in_flight: int = 1024) -> float:
        """Returns samples a second, from the first that is published to the last score that is read."""
        commands, connection = cycle(_commands(source)), self.client.connection_pool.get_connection()
        sent = received = 0
        began = time.perf_counter()
        while received < count:
            batch = list(islice(commands, min(128, count - sent, in_flight - (sent - received))))
            sent += len(batch)
            may_send_more = sent < count and sent - received < in_flight
            read = ("XREAD", *(() if may_send_more else ("BLOCK", 30_000)), "STREAMS", KEYS.scores, self._last)
            rest = ("XTRIM", KEYS.scores, "MINID", "~", self._last), read
            connection.send_packed_command([b"".join([*batch, *map(hiredis.pack_command, rest)])])
            *_, reply = (connection.read_response() for _ in range(len(batch) + len(rest)))
            assert reply or may_send_more, "no score has come"
            for self._last, fields in reply[0][1] if reply else ():
                assert b"scored" in fields, fields
                received += 1
        seconds = time.perf_counter() - began
        self.client.connection_pool.release(connection)
        return count / seconds

    def round_trips(self, count: int) -> list[float]:
        """Returns the times of single round trips in ms. There is a pause before each."""
        return [time.sleep(0.005) or 1000 / self.rate("trivial", 1) for _ in range(count)]


@contextlib.contextmanager
def bench() -> Iterator[Bench]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        yield Bench(Path(folder), stack)
