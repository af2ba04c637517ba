"""Building the trainer's parts, and running the training loop together with the tasks that read and watch Redis."""

import asyncio
import contextlib
import logging

from infra.messages.types import Progress
from infra.settings.config import Config
from infra.streams.broker import Broker
from infra.streams.meter import WorkTotals
from infra.tasks import StopSignal, gather_or_cancel, race
from trainer.batches.failures import TooManyFailures
from trainer.batches.outdated import outdated_scores
from trainer.batches.reader import GroupReader
from trainer.batches.waits import WaitMeter
from trainer.checkpoints.run_state import RunState
from trainer.control.batch_source import BatchSource, StopRequested
from trainer.control.checkpointer import Checkpointer, OnCheckpoint
from trainer.control.delivery import Delivery, open_delivery
from trainer.control.device import TrainerDevice
from trainer.control.evaluator import Evaluator
from trainer.control.publisher import Publisher
from trainer.control.recovery import recover
from trainer.control.redis_state import RedisState
from trainer.control.updater import Updater
from trainer.engine.engine import Engine
from trainer.lease import TrainerLease
from trainer.loop import TrainingLoop
from trainer.reporting.reporter import Reporter

log = logging.getLogger(__name__)


class TrainerSession:
    """One trainer process's work on a run: it recovers the run's state, and trains until the end or a stop."""

    def __init__(
        self,
        config: Config,
        broker: Broker,
        lease: TrainerLease,
        state: RunState,
        engine: Engine,
        stop: StopSignal,
        on_checkpoint: OnCheckpoint,
    ) -> None:
        self._config, self._broker, self._lease = config, broker, lease
        self._state, self._engine, self._stop = state, engine, stop
        self._redis = RedisState(config, broker, lease, state)
        self._device = TrainerDevice(config.mode, broker, engine)
        self._checkpointer = Checkpointer(config, state, engine, self._device, lease, stop, on_checkpoint)
        self.reporter = Reporter(config, state.metrics_file, lease.fence)
        self._waits = WaitMeter()
        self.has_recovered = False
        """Whether the model in memory has reached the run's current step, so that it is worth saving on a stop."""

    def totals(self) -> WorkTotals:
        """Returns the counters for the trainer's heartbeats."""
        return self._waits.added_to(self.reporter.totals)

    async def run(self) -> None:
        state = self._state
        state.record.save(state.output)
        self._lease.claim(state.output.owner_id)
        await self._redis.set_up()
        with contextlib.closing(open_delivery(self._config, self._broker, self._lease.fence)) as delivery:
            try:
                await race(self._work(delivery), delivery.serve())
            except Exception as error:
                self.reporter.write_stop(error)
                raise

    async def _work(self, delivery: Delivery) -> None:
        state = self._state
        if not state.is_finished:
            await self._read_and_train(delivery)
        if state.is_finished:
            await self._redis.finish()
            await delivery.clear()
            log.info("finished at step %d. The model is in %s", state.step, state.output.final)

    async def _read_and_train(self, delivery: Delivery) -> None:
        state, broker = self._state, self._broker
        # An earlier trainer's weights may be gone, so no worker may use them while this trainer loads its model.
        await self._redis.announce(Progress(policy_version=state.step))
        is_outdated = await outdated_scores(broker, all_of_them=state.record.rescore)
        reader = GroupReader(
            broker, state.needs, self.reporter.shadow_log.add, is_outdated, self._config.trainer.max_failed
        )
        loop, training_ended = self._build_loop(reader, delivery), asyncio.Event()
        training = gather_or_cancel(self._train(loop, training_ended), reader.serve(training_ended))
        background = loop.publisher.serve(), loop.checkpointer.serve(), self._redis.repair_after_data_loss(reader)
        await race(training, *background)

    def _build_loop(self, reader: GroupReader, delivery: Delivery) -> TrainingLoop:
        config, state = self._config, self._state
        publisher = Publisher(config.trainer, state, self._engine, delivery, self._redis, self._lease, self._stop)
        batches = BatchSource(
            config, self._broker, state, reader, publisher, self._device, self._lease, self._stop, self._waits
        )
        return TrainingLoop(
            state=state,
            batches=batches,
            updater=Updater(config, self._engine, self._device),
            publisher=publisher,
            evaluator=Evaluator(state, batches, self.reporter),
            checkpointer=self._checkpointer,
            reporter=self.reporter,
        )

    async def _train(self, loop: TrainingLoop, ended: asyncio.Event) -> None:
        await self.reporter.open(self._state.record.id, self._state.step)
        await self._device.reserve()
        await recover(self._config, self._state, self._engine, loop.updater, self._checkpointer, self.reporter)
        self.has_recovered = True
        try:
            await loop.run()
        except StopRequested:
            await self._checkpointer.save()
            log.warning("stopped, with a checkpoint of step %d", self._state.step)
        except TooManyFailures:
            await self._checkpointer.save()
            await self.reporter.close()
            raise
        await self.reporter.close()
        ended.set()
