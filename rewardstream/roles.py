"""The entry point of each role's process. A role connects, and serves until the run is done or a signal comes."""

import asyncio
import logging
import os
import sys
from collections.abc import Awaitable
from functools import partial
from typing import TYPE_CHECKING

from infra.coordination.heartbeat import PRODUCING, WorkerReport, send_heartbeats
from infra.coordination.progress import wait_until_done
from infra.errors import InputError
from infra.messages.types import DEFAULT_POOL
from infra.processes import tune_for_many_messages, worker_name
from infra.settings.config import Config
from infra.settings.pools import Pool
from infra.streams.broker import Broker
from infra.tasks import StopSignal, gather_or_cancel, race, run_blocking
from rewardstream.launcher.cores import device_environment
from rewardstream.launcher.producer import make_producer
from rewardstream.launcher.readiness import announce_ready, is_launched
from rewardstream.launcher.redis_server import find_redis

if TYPE_CHECKING:
    from agent_workers.worker import AgentWorker

log = logging.getLogger(__name__)


async def run_producer(config: Config, stop: asyncio.Event) -> None:
    config.require("model", "data", "trainer")
    # The producer needs only a tokenizer. Without torch, transformers starts in half the time and memory.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"

    async def serve() -> None:
        producer = await run_blocking(make_producer, config)
        await broker.create_groups(broker.keys.training_groups(config.pools))
        announce_ready()
        beating = send_heartbeats(broker, WorkerReport(name=worker_name(), stage=PRODUCING))
        await race(producer.serve(broker), _until_done(config, broker), beating)

    async with _connect(config) as broker:
        await race(serve(), stop.wait())


async def run_agent_worker(config: Config, replica: int, stop: asyncio.Event) -> None:
    config.require("model", "trainer")
    os.environ.update(device_environment(config.rollout.devices, replica))
    async with _connect(config) as broker:

        async def start() -> "AgentWorker":
            worker_class = await run_blocking(_import_agent_worker)  # The import is slow, and must not delay a signal.
            worker = worker_class(config, broker, config.search)
            await gather_or_cancel(worker.start(), broker.create_groups(broker.keys.training_groups(config.pools)))
            return worker

        starting = asyncio.ensure_future(start())
        await race(starting, stop.wait())
        if not stop.is_set():
            announce_ready()
            await _serve_until_done(starting.result().serve(stop), config, broker, stop)


async def run_reward_worker(
    config: Config, pool_name: str | None, replica: int, stop: asyncio.Event, *, debug: bool
) -> None:
    """Serve one pool. With `debug`, the rewards run in this process."""
    from reward_workers.worker import RewardWorker

    config.require("rewards")
    pool = _choose_pool(config, pool_name)
    os.environ.update(device_environment(pool.settings.devices, replica))

    async def start() -> None:
        await worker.start()
        tune_for_many_messages()
        announce_ready()
        log.info("scoring with %s, in %s", ", ".join(pool.rewards), config.mode)

    async with _connect(config) as broker:
        worker = RewardWorker(config, pool, broker, config.search, inline=debug)
        try:
            await race(start(), stop.wait())
            if not stop.is_set():
                await _serve_until_done(worker.serve(stop), config, broker, stop)
        finally:
            await worker.close()
        log.info("finished %d samples", worker.finished)


async def run_trainer(config: Config, stop: StopSignal, *, fresh: bool) -> int:
    """Train, with one rank for each of `trainer.devices`, and return the exit status."""
    from rewardstream.status.shortage import announce_shortages
    from rewardstream.status.status_file import keep_status_file
    from trainer.engine.engine import start_engine
    from trainer.engine.follower import follow
    from trainer.engine.parallel.environment import is_follower, under_torchrun
    from trainer.reporting.trackers import check_installed
    from trainer.start import train

    config.require("model", "data", "trainer")
    check_installed(config)
    devices = config.trainer.devices
    if devices and under_torchrun() and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) != len(devices):
        raise InputError(f"trainer.devices has {len(devices)}, and torchrun has started another number of ranks here")
    os.environ.update(device_environment(devices, 0, len(devices)))
    if is_follower():
        return follow()

    async def on_checkpoint(step: int) -> None:
        if config.trainer.eval_checkpoints:
            from rewardstream.offline.commands import queue_evaluation

            await queue_evaluation(config, step)

    async def on_fresh() -> None:
        from rewardstream.offline.commands import delete_jobs

        await delete_jobs(config)

    async with _connect(config) as broker, start_engine(len(devices)) as engine:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:  # The other ranks wait for this one, even if no step is left.
            await race(engine.connect(), engine.failure(), stop.wait())
        reporting = [keep_status_file(config)]
        if not is_launched():  # `rewardstream run` does this itself, from before the trainer starts.
            reporting.append(announce_shortages(config, broker, partial(log.warning, "%s")))
        training = train(config, broker, engine, stop, on_checkpoint, fresh=fresh, on_fresh=on_fresh)
        await race(training, *reporting)
    return 0


def _import_agent_worker() -> type["AgentWorker"]:
    from agent_workers.worker import AgentWorker

    return AgentWorker


def _choose_pool(config: Config, name: str | None) -> Pool:
    """Return the pool with this name. Without a name, return the only pool, or else the default pool."""
    pools = {pool.name: pool for pool in config.pools}
    name = name or (config.pools[0].name if len(pools) == 1 else DEFAULT_POOL)
    if name not in pools:
        raise InputError(f"--pool must be one of the config's pools: {', '.join(pools)}")
    return pools[name]


def _connect(config: Config) -> Broker:
    return Broker(find_redis(config), config.run, config.redis.lease)


async def _serve_until_done(serving: Awaitable[None], config: Config, broker: Broker, stop: asyncio.Event) -> None:
    """Run a worker, and set `stop` when the run is done, so that the worker drains as it does on a signal."""

    async def stop_when_done() -> None:
        await _until_done(config, broker)
        stop.set()
        await asyncio.Future()

    await race(serving, stop_when_done())


async def _until_done(config: Config, broker: Broker) -> None:
    """Wait until the run has reached its last step.

    Without a `trainer` section, this never returns. Nor does it under `rewardstream run`, which takes a role's exit for
    a fault, and stops the roles itself.
    """
    if config.settings.trainer is None or is_launched():
        await asyncio.Future()
    await wait_until_done(broker, config.trainer.steps)
    log.info("the run has reached step %d", config.trainer.steps)
