"""Reward workers and clients in a test's own process, for tests of how they share a pool."""

import asyncio
import contextlib
from collections import Counter

from infra.messages.codec import encode
from infra.messages.types import SampleMeta, Trajectory
from infra.streams.broker import Broker
from producers.clients.submit import Submitter
from reward_workers.worker import RewardWorker
from rewardstream import Sample
from rewardstream.configs import config_of
from tests.support.files import write_code
from tests.support.processes import eventually

# A response is its sender's name and the seconds that scoring it takes.
REWARDS = """
    import asyncio, pathlib, time

    def begin(response):
        name, seconds = response.split()
        with open(pathlib.Path(__file__).with_name("calls"), "a") as calls:
            calls.write(name + "\\n")
        return float(seconds)

    def blocks(sample):
        time.sleep(begin(sample.response))
        return 1

    async def waits(sample):
        await asyncio.sleep(begin(sample.response))
        return 1

    async def compares(samples):
        await asyncio.sleep(max([begin(sample.response) for sample in samples]))
        return [len(samples)] * len(samples)

    def for_trl(completions, **kwargs):
        time.sleep(sum(map(begin, completions)))
        return [1] * len(completions)
"""


def samples(name, count, seconds=0.0, size=1):
    """Return `count` samples in groups of `size`, each of which takes `seconds` to score."""
    return [Sample(prompt=f"prompt {n // size}", response=f"{name} {seconds}") for n in range(count)]


class SharedPool:
    """A run's Redis, with methods that start workers and clients. They all end with the context."""

    def __init__(self, server, run, folder):
        self.server, self.broker, self.folder = server, Broker(server.url, run), folder
        self.keys, self._stack, self._tasks = self.broker.keys, contextlib.AsyncExitStack(), []
        write_code(folder / "shared_rewards.py", REWARDS)

    async def __aenter__(self):
        await self._stack.enter_async_context(self.broker)
        return self

    async def __aexit__(self, *_):
        for task in self._tasks:
            task.cancel()
        ends = await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._stack.aclose()
        assert not [end for end in ends if isinstance(end, Exception)]

    def task(self, work):
        self._tasks.append(asyncio.ensure_future(work))
        return self._tasks[-1]

    def reward(self, function, **settings):
        return {"use": f"{self.folder}/shared_rewards.py:{function}", **settings}

    async def start_workers(self, *rewards, **config):
        """Start one worker for each pool of these rewards. Only rewards that block get processes of their own."""
        config = config_of({"rewards": {f"r{n}": reward for n, reward in enumerate(rewards)}, **config})
        inline = not any(reward["use"].endswith(("blocks", "for_trl")) for reward in rewards)
        for pool in config.pools:
            worker = RewardWorker(config, pool, self.broker, [], inline=inline)
            self._stack.push_async_callback(worker.close)
            await worker.start()
            self.task(worker.serve(asyncio.Event()))

    def client(self, team="", broker=None):
        submitter = Submitter(broker or self.broker, 50, team)
        submitter.serving = self.task(submitter.serve())
        return submitter

    def score(self, client, batch):
        """Return a task that scores the samples, and returns their rewards."""

        async def rewards():
            return [score.reward async for _, score in client.score(enumerate(batch))]

        return self.task(rewards())

    def push_step(self, batch, size=1):
        """Append a run's own samples, as agent workers would."""
        pipeline = self.server.client.pipeline()
        for n, sample in enumerate(batch):
            meta = SampleMeta(id="", kind="train", group=f"train-{n // size}", size=size).for_sample(n % size, 0)
            pipeline.xadd(self.keys.trajectories, encode(Trajectory(meta=meta, sample=sample)))
        pipeline.execute()

    def order(self):
        """Return the sender of each sample that a reward has begun on."""
        path = self.folder / "calls"
        return path.read_text().split() if path.exists() else []

    def calls(self):
        return Counter(self.order())

    async def until_called(self, *names):
        await eventually(lambda: set(names) <= set(self.calls()))

    async def backlog(self):
        streams = (self.keys.trajectories, self.keys.groups("default"))
        return sum([await self.broker.backlog(stream, "pool:default") for stream in streams])

    async def until_drained(self):
        while await self.backlog():
            await asyncio.sleep(0.02)
