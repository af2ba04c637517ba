"""The training loop: take a batch, update the policy, publish the weights."""

from dataclasses import dataclass

from trainer.checkpoints.run_state import RunState
from trainer.control.batch_source import BatchSource
from trainer.control.checkpointer import Checkpointer
from trainer.control.evaluator import Evaluator
from trainer.control.publisher import Publisher
from trainer.control.updater import Updater
from trainer.reporting.reporter import Reporter
from trainer.reporting.timing import StepTimer


@dataclass(frozen=True)
class TrainingLoop:
    """The steps of a run, from the current one to the last. `trainer/session.py` builds the parts.

    The publisher and the checkpointer only copy tensors here. They write them in the background, during the next step.
    """

    state: RunState
    batches: BatchSource
    updater: Updater
    publisher: Publisher
    evaluator: Evaluator
    checkpointer: Checkpointer
    reporter: Reporter

    async def run(self) -> None:
        await self.publisher.publish()
        await self.evaluator.evaluate_if_due()
        while self.state.has_steps_left:
            await self._step()
            await self.evaluator.evaluate_if_due()
        await self.checkpointer.save_final()

    async def _step(self) -> None:
        timer = StepTimer()
        with timer.measure("wait"):
            batch = await self.batches.take()
        with timer.measure("journal"):
            await self.batches.commit(batch)
            await self.reporter.write_samples(batch)
        with timer.measure("update"):
            metrics = await self.updater.update(batch)
        metrics |= self.reporter.shadow_log.write(batch.step, batch.groups)
        with timer.measure("publish"):
            await self.publisher.publish()
        with timer.measure("checkpoint"):
            await self.checkpointer.save_if_due(metrics | timer.metrics())
        await self.reporter.finish_step(batch, metrics | timer.metrics())
