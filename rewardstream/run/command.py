"""Runs Redis and the four roles on this machine, as the same processes that a cluster would run."""

import os
import shlex
import signal
from collections.abc import Sequence

from infra.errors import INTERRUPTED, RunError
from infra.output import OutputFolder
from infra.settings.config import Config
from infra.streams.broker import Broker
from infra.streams.consumer import release_all
from infra.tasks import StopSignal, gather_or_cancel, race
from infra.weights.store import check_weight_store
from rewardstream.launcher.console import show
from rewardstream.launcher.cores import share_cores, thread_environment, usable_cores
from rewardstream.launcher.handover import CommandConfig, child_command
from rewardstream.launcher.model_servers import launch_policy, start_servers, until_healthy
from rewardstream.launcher.redis_server import connected
from rewardstream.launcher.reward_workers import start_reward_workers
from rewardstream.launcher.supervisor import ChildProgram, Supervisor
from rewardstream.run.progress import ProgressDisplay, print_answers
from rewardstream.status.shortage import announce_shortages
from trainer.checkpoints.rewind import rewind_if_needed
from trainer.checkpoints.run_record import check_is_ours, claimed, delete_results, open_record
from trainer.lease import TrainerLease
from trainer.reporting.trackers import check_installed


async def run_locally(command: CommandConfig, stop: StopSignal, *, fresh: bool) -> int:
    """Start or resume the run, wait until it is done or `stop` is set, and return the exit status."""
    config = command.config
    config.require("model", "data", "rewards", "trainer")
    check_installed(config)
    output = OutputFolder(config.output)
    check_is_ours(output)
    if outage := await check_weight_store(config.trainer, for_writing=True):
        show(f"The run will wait, because {outage}.")
    async with connected(config, output.redis, show) as (broker, redis_supervisor), Supervisor(show) as supervisor:
        if not config.redis.url:
            # This process has locked the embedded Redis's folder, so every lease there belongs to a dead process.
            await broker.call("DEL", broker.keys.lease, broker.keys.holders)
            await release_all(broker, config.pools)
        run = _LocalRun(command, broker, supervisor)
        try:
            shortages = announce_shortages(config, broker, show)
            await race(run.run(fresh=fresh), shortages, redis_supervisor.failure(), supervisor.failure(), stop.wait())
            if run.trainer and stop.is_set() and not stop.urgent.is_set():
                show("The trainer is saving a checkpoint. Ctrl-C stops it at once, and loses nothing.")
                run.trainer.signal(signal.SIGTERM)
                await race(run.trainer.wait_for_exit(), stop.urgent.wait())
        finally:
            if run.trainer:
                run.trainer.signal(signal.SIGINT)
    if stop.is_set():
        show("Stopped. The same command resumes the run" + (", without --fresh." if fresh else "."))
        return INTERRUPTED
    print_answers(output)
    show(f"The model is in {shlex.quote(str(output.final))}, and the metrics are beside it.")
    return 0


class _LocalRun:
    """The roles of one run, as processes on this machine."""

    def __init__(self, command: CommandConfig, broker: Broker, supervisor: Supervisor) -> None:
        self._config = config = command.config
        self._overrides = command.overrides
        self._broker = broker
        self._supervisor = supervisor
        self._threads = share_cores(usable_cores(), config.rollout.workers, config.trainer.steps_ahead)
        self.trainer: ChildProgram | None = None

    async def run(self, *, fresh: bool) -> None:
        """Start the roles in order, and wait until the trainer has finished."""
        if not await self._prepare_redis(fresh=fresh):
            return
        served = await self._start_producer_and_reward_workers()
        await self._start_agent_workers(served)
        if fresh:  # Old results are deleted only now, when the data, the rewards and the agents are known to work.
            delete_results(OutputFolder(self._config.output))
        await self._train(served)

    async def _prepare_redis(self, *, fresh: bool) -> bool:
        """Empty the run's keys, or rewind them to where the run resumes. Return False if no step is left to train."""
        config = self._config
        with claimed(config, self._broker):
            async with TrainerLease(self._broker) as lease:
                if fresh:
                    from rewardstream.offline.commands import delete_jobs

                    await delete_jobs(config)
                    await lease.empty_redis(config.pools)
                    return True
                record = await open_record(config, self._broker)
                if (record.finished or 0) >= config.trainer.steps:
                    show(f"This run has reached step {record.finished}. Raise trainer.steps to go on, or use --fresh.")
                    return False
                await rewind_if_needed(config, lease, record)
                return True

    async def _start_producer_and_reward_workers(self) -> Config:
        """Start both, and wait until they are ready. Return the config with the URLs of the launched servers."""
        config = self._config
        producer = self._start_role("producer", config, threads=1)
        has_reward_models = any(reward.server or reward.runs_a_model for reward in config.rewards.values())
        if has_reward_models or config.rollout.traits.uses_servers:
            await producer.ready.wait()  # Bad data should be reported before a model takes minutes to load.
        served = await start_servers(config, self._supervisor)
        await start_reward_workers(served, self._broker, self._supervisor)
        await producer.ready.wait()
        await self._broker.create_groups(self._broker.keys.training_groups(config.pools))
        return served

    async def _start_agent_workers(self, served: Config) -> None:
        """Start the policy's servers, if it needs any, and then the agent workers."""
        config = self._config
        threads = self._threads.agent_worker
        urls = launch_policy(config, self._supervisor, thread_environment(threads), self._broker)
        await until_healthy(urls, self._supervisor)
        rollout = config.rollout.model_copy(update={"urls": urls}) if urls else config.rollout
        for_workers = config.changed(agents=served.settings.agents, rollout=rollout)
        workers = [
            self._start_role("agent-worker", for_workers, threads, ["--replica", str(replica)])
            for replica in range(config.rollout.workers)
        ]
        # A worker that is ready has loaded the user's agents, and in colocate mode has put the servers to sleep.
        if config.settings.agents or config.rollout.traits.uses_servers:
            await gather_or_cancel(*(worker.ready.wait() for worker in workers))

    async def _train(self, served: Config) -> None:
        """Start the trainer, and show its progress until it exits."""
        config = self._config
        show(
            f"Run {config.run}: {config.trainer.steps} steps of {config.model.name}, in {config.mode}. "
            f"Redis is at {self._broker.address}."
        )
        display = ProgressDisplay(config, self._broker)
        ranks = max(1, len(config.trainer.devices))
        self.trainer = self._start_role("trainer", config, max(1, self._threads.trainer // ranks))
        job_worker = self._start_job_worker(served) if config.trainer.eval_checkpoints else None
        await race(self.trainer.ended.wait(), display.follow())
        await display.catch_up()
        record = await open_record(config, self._broker)
        if (record.finished or 0) < config.trainer.steps:
            raise RunError("the trainer was stopped. The same command resumes the run")
        if job_worker:
            show("Waiting for the evaluations of the last checkpoints.")
            await job_worker.ended.wait()

    def _start_role(self, role: str, config: Config, threads: int, options: Sequence[str] = ()) -> ChildProgram:
        environment = {**os.environ, **thread_environment(threads)}
        environment.pop("LOCAL_RANK", None)  # The trainer must not take itself for a rank that torchrun has started.
        return self._supervisor.start_role(role, config, environment, options)

    def _start_job_worker(self, served: Config) -> ChildProgram:
        config = self._config.changed(agents=served.settings.agents)
        return self._supervisor.start(
            "job worker",
            child_command(["jobs", "work", "--until-done"], config),
            {**os.environ, **thread_environment(1)},
            config=CommandConfig(config, self._overrides),
        )
