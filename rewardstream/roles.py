"""Each role as a process: check its input, connect, and serve until the run is done or a signal comes."""

import asyncio
import logging
import os
import sys
from collections.abc import Awaitable
from pathlib import Path
from typing import TYPE_CHECKING

from infra.errors import InputError
from infra.settings.config import Config
from infra.streams.broker import Broker
from infra.streams.keys import DEFAULT_POOL, pool_group
from infra.streams.progress import wait_until_done
from infra.tasks import compute, race
from reward_workers.builtins import NEED_GROUND_TRUTH
from rewardstream.launcher.readiness import announce_ready
from rewardstream.launcher.server import find_redis

if TYPE_CHECKING:
    from agent_workers.worker import AgentWorker

log = logging.getLogger(__name__)


async def run_producer(config: Config, stop: asyncio.Event) -> None:
    from producers.producer import Producer

    config.require("model", "data", "trainer")
    # It needs a tokenizer only. Without torch to import, transformers starts in half the time and memory.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    needs_ground_truth = any(reward.use in NEED_GROUND_TRUTH for reward in config.settings.rewards.values())

    async def serve() -> None:
        producer = await compute(lambda: Producer(config, needs_ground_truth=needs_ground_truth))
        await broker.create_groups(broker.keys.training_groups())
        announce_ready()
        await race(producer.serve(broker), _until_done(config, broker))

    async with _connect(config) as broker:
        await race(serve(), stop.wait())


async def run_agent_worker(config: Config, stop: asyncio.Event) -> None:
    config.require("model", "trainer")
    async with _connect(config) as broker:

        def load() -> "AgentWorker":
            from agent_workers.worker import AgentWorker

            return AgentWorker(config, broker)

        loading = asyncio.ensure_future(compute(load))
        await race(asyncio.gather(loading, broker.create_groups(broker.keys.training_groups())), stop.wait())
        if not stop.is_set():
            await _serve_until_done(loading.result().serve(stop), config, broker, stop)


async def run_reward_worker(config: Config, pool: str, search: Path, stop: asyncio.Event) -> None:
    """A reward's module may be installed, in the folder `search`, or in the working directory."""
    from reward_workers.worker import RewardWorker

    config.require("rewards")
    if pool != DEFAULT_POOL:
        raise InputError(f"--pool: there is no pool {pool!r}. All rewards are in the pool {DEFAULT_POOL!r}")

    async def start() -> None:
        await worker.load()
        await broker.create_groups([(broker.keys.trajectories, pool_group(pool))])
        announce_ready()
        log.info("scoring with %s", ", ".join(config.rewards))

    async with _connect(config) as broker:
        worker = RewardWorker(broker, pool, config.rewards, [str(search.absolute()), os.getcwd()])
        try:
            await race(start(), stop.wait())
            if not stop.is_set():
                await _serve_until_done(worker.serve(stop), config, broker, stop)
        finally:
            await worker.close()
        log.info("finished %d samples", worker.finished)


async def run_trainer(config: Config, stop: asyncio.Event, *, fresh: bool) -> None:
    from trainer.loop import train

    config.require("model", "data", "trainer")
    async with _connect(config) as broker:
        await race(train(config, broker, fresh=fresh), stop.wait())


def _connect(config: Config) -> Broker:
    return Broker(find_redis(config), config.run, config.redis.lease)


async def _serve_until_done(serving: Awaitable[None], config: Config, broker: Broker, stop: asyncio.Event) -> None:
    """A worker ends by `stop` in any case, so that it drains."""

    async def stop_when_done() -> None:
        if config.settings.trainer:
            await _until_done(config, broker)
            stop.set()
        await asyncio.Future()

    await race(serving, stop_when_done())


async def _until_done(config: Config, broker: Broker) -> None:
    await wait_until_done(broker, config.trainer.steps)
    log.info("the run has reached step %d", config.trainer.steps)
