"""`rewardstream run`: Redis and the four roles, as the same processes that a cluster would run."""

import asyncio
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from infra.errors import INTERRUPTED, RunError
from infra.output import OutputFolder
from infra.settings.config import Config
from infra.settings.load import load_config
from infra.streams.broker import Broker
from infra.tasks import race
from rewardstream.launcher.cores import share_cores, thread_environment, usable_cores
from rewardstream.launcher.display import Display, print_answers, show
from rewardstream.launcher.scoring import start_servers, start_workers
from rewardstream.launcher.server import connected
from rewardstream.launcher.supervisor import Started, Supervisor
from trainer.lease import Lease
from trainer.record import check_is_ours, delete_results, open_record


async def run_locally(path: Path, overrides: Sequence[str], stop: asyncio.Event, *, fresh: bool) -> int:
    config = load_config(path, overrides)
    config.require("model", "data", "rewards", "trainer")
    output = OutputFolder(config.output)
    check_is_ours(output)
    async with connected(config, output.redis, show) as (broker, server), Supervisor(show) as roles:
        if not config.redis.url:
            # The folder's lock is ours, so a lease that is left there is a dead trainer's.
            await broker.call("DEL", broker.keys.lease)
        launch = _Launch(config, [str(path), *overrides], broker, roles)
        await race(launch.run(fresh=fresh), server.failure(), roles.failure(), stop.wait())
    if stop.is_set():
        show("Stopped. The same command resumes the run" + (", without --fresh." if fresh else "."))
        return INTERRUPTED
    print_answers(output)
    show(f"The model is in {shlex.quote(str(output.final))}, and the metrics are beside it.")
    return 0


class _Launch:
    def __init__(self, config: Config, arguments: list[str], broker: Broker, roles: Supervisor) -> None:
        self._config, self._arguments, self._broker, self._roles = config, arguments, broker, roles

    async def run(self, *, fresh: bool) -> None:
        config, broker, output = self._config, self._broker, OutputFolder(self._config.output)
        async with Lease(broker) as lease:
            if fresh:
                await lease.empty_redis(config.pools)
            elif ((await open_record(config, broker)).finished or 0) >= config.trainer.steps:
                show(f"This run has reached step {config.trainer.steps}. Raise trainer.steps to go on, or use --fresh.")
                return
        # These check the data and the rewards. Only then do models load, and are old results deleted.
        producer = self._start("producer", 1)
        if any(reward.server or reward.runs_a_model for reward in config.rewards.values()):
            await producer.ready.wait()
        await start_workers(await start_servers(config, self._roles), broker, self._roles)
        await producer.ready.wait()
        if fresh:
            delete_results(output)

        threads = share_cores(usable_cores(), config.rollout.workers, config.trainer.max_staleness)
        show(
            f"Run {config.run}: {config.trainer.steps} steps of {config.model.name}, in {config.mode}. "
            f"Redis is at {broker.address}."
        )
        await broker.create_groups(broker.keys.training_groups(config.pools))
        display = Display(config, broker)
        trainer = self._start("trainer", threads.trainer)
        for replica in range(config.rollout.workers):
            self._start("agent-worker", threads.agent_worker, "--replica", str(replica))
        await race(trainer.ended.wait(), display.follow())
        await display.catch_up()
        if ((await open_record(config, broker)).finished or 0) < config.trainer.steps:
            raise RunError("the trainer was stopped. The same command resumes the run")

    def _start(self, role: str, threads: int, *options: str) -> Started:
        return self._roles.start_role(role, self._arguments, {**os.environ, **thread_environment(threads)}, options)
