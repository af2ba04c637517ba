"""The trainer's entry point: it takes ownership of the run, starts a session, and decides when to give up on a stop."""

import os
from collections.abc import Awaitable, Callable

from infra.coordination.heartbeat import TRAINING, WorkerReport, send_heartbeats
from infra.output import OutputFolder, explaining_a_full_disk
from infra.processes import worker_name
from infra.settings.config import Config
from infra.streams.broker import Broker
from infra.tasks import StopSignal, race
from infra.weights.store import check_weight_store
from trainer.checkpoints.rewind import rewind_if_needed
from trainer.checkpoints.run_record import claimed, delete_results, open_record
from trainer.checkpoints.run_state import RunState
from trainer.control.checkpointer import OnCheckpoint
from trainer.engine.engine import Engine
from trainer.lease import TrainerLease
from trainer.session import TrainerSession


async def train(
    config: Config,
    broker: Broker,
    engine: Engine,
    stop: StopSignal,
    on_checkpoint: OnCheckpoint,
    *,
    fresh: bool = False,
    on_fresh: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """Train to `trainer.steps`, from where the output folder left off. It is safe to end this at any moment.

    After a `stop` that is not urgent, the trainer first finishes its step and saves a checkpoint. With `fresh`,
    `on_fresh` is awaited once this trainer owns the run, and before the old results are deleted.
    """
    session: TrainerSession | None = None

    async def work() -> None:
        nonlocal session
        # Only a mistake stops the trainer here. An outage is waited out when the trainer publishes.
        await check_weight_store(config.trainer, for_writing=True)
        async with TrainerLease(broker) as lease:
            if fresh:
                if on_fresh:
                    await on_fresh()
                delete_results(OutputFolder(config.output))
                await lease.empty_redis(config.pools)
            record = await rewind_if_needed(config, lease, await open_record(config, broker))
            state = RunState(config, record, lease.fence)
            session = TrainerSession(config, broker, lease, state, engine, stop, on_checkpoint)
            identity = WorkerReport(name=worker_name(), stage=TRAINING, ranks=int(os.environ.get("WORLD_SIZE", 1)))
            await race(session.run(), lease.keep(), send_heartbeats(broker, identity, session.totals))

    async def until_it_must_end() -> None:
        await stop.wait()
        if session and session.has_recovered:
            await stop.urgent.wait()

    with claimed(config, broker), explaining_a_full_disk(OutputFolder(config.output)):
        await race(work(), until_it_must_end(), engine.failure())
