"""Sets up scoring for `score`, `rescore`, `check`, `serve` and `Client`, which all take this one path."""

import asyncio
from collections.abc import Awaitable, Callable

from infra.settings.config import Config
from infra.streams.broker import Broker
from infra.tasks import gather_or_cancel, race
from producers.clients.submit import Submitter
from rewardstream.launcher.cores import usable_cores
from rewardstream.launcher.model_servers import start_servers
from rewardstream.launcher.redis_server import connected
from rewardstream.launcher.reward_workers import start_reward_workers
from rewardstream.launcher.supervisor import Supervisor

_DEBUG_PATIENCE_SECONDS = 10**7  # A person may stay at a breakpoint for any time.
_MAX_DEFAULT_WORKERS = 4


def default_workers() -> int:
    """Return how many reward workers a command starts when it has the machine to itself."""
    return min(usable_cores(), _MAX_DEFAULT_WORKERS)


async def with_scoring(
    config: Config,
    work: Callable[[Submitter], Awaitable[None]],
    show: Callable[[str], None],
    *,
    patience: float = 120,
    workers: int = 1,
    debug: bool = False,
) -> None:
    """Call `work` with a submitter, through which it can have samples scored. `with_workers` provides the workers.

    `patience` is how many seconds to wait for a score, beyond the rewards' longest time-out.
    """

    async def submit(broker: Broker) -> None:
        submitter = Submitter(broker, _DEBUG_PATIENCE_SECONDS if debug else patience_for(config, patience))
        try:
            await race(work(submitter), submitter.serve())
        finally:
            await submitter.close()

    await with_workers(config, submit, show, workers=workers, debug=debug)


def patience_for(config: Config, patience: float) -> float:
    """Return the seconds that a submitter waits for a score: `patience`, and the rewards' longest time-out."""
    return patience + max((reward.timeout for reward in config.settings.rewards.values()), default=0)


async def with_workers(
    config: Config,
    work: Callable[[Broker], Awaitable[None]],
    show: Callable[[str], None],
    *,
    workers: int = 1,
    debug: bool = False,
) -> None:
    """Call `work` with a connection to the Redis on which the config's reward workers listen.

    If the config has a `redis.url`, the reward workers that already run there do the scoring. Otherwise a Redis, model
    servers and reward workers are started, and are stopped when `work` ends.

    `workers` is the size of each pool for which the config gives none. With `debug`, the rewards run in this process.
    """
    async with connected(config, None, show) as (broker, redis_supervisor), Supervisor(show) as supervisor:

        async def start_and_work() -> None:
            if config.redis.url:
                return await work(broker)
            served = await start_servers(config, supervisor)
            if debug:
                return await _with_inline_workers(served, broker, lambda: work(broker))
            await start_reward_workers(served, broker, supervisor, workers)
            return await work(broker)

        await race(start_and_work(), redis_supervisor.failure(), supervisor.failure())


async def _with_inline_workers(config: Config, broker: Broker, work: Callable[[], Awaitable[None]]) -> None:
    """Run `work` beside one reward worker for each pool, all in this process."""
    from reward_workers.worker import RewardWorker

    workers = [RewardWorker(config, pool, broker, config.search, inline=True) for pool in config.pools]
    await gather_or_cancel(*(worker.start() for worker in workers))
    await race(work(), *(worker.serve(asyncio.Event()) for worker in workers))
