"""The trainer: take the next batch, write it down, learn from it, and publish."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from infra.errors import RunError
from infra.messages.types import Progress, Ticket
from infra.output import OutputFolder, remove
from infra.settings.config import Config
from infra.settings.schema import TrainerSettings
from infra.streams.agreement import publish_settings
from infra.streams.broker import Broker
from infra.streams.keys import TRAINER
from infra.streams.turns import TRAIN, give_turn
from infra.tasks import compute, race, together
from trainer.batch import Group, make_batch
from trainer.failures import Failures
from trainer.intake import Intake
from trainer.join import GroupKey
from trainer.journal import Journal
from trainer.lease import Lease
from trainer.metrics import Line, MetricsFile, describe, eval_metrics, step_metrics, write_answers
from trainer.record import Record, delete_results, open_record
from trainer.schedule import admit_until, is_evaluated
from trainer.shadows import Shadows
from trainer.turns import lend_device

if TYPE_CHECKING:
    from trainer.state import ModelState

log = logging.getLogger(__name__)


async def train(config: Config, broker: Broker, *, fresh: bool = False) -> None:
    """Train to `trainer.steps`, from where the output folder left off. It is safe to stop this at any moment."""
    async with Lease(broker) as lease:
        if fresh:
            delete_results(OutputFolder(config.output))
            await lease.empty_redis(config.pools)
        record = await open_record(config, broker)
        await race(_Trainer(config, broker, lease, record).run(), lease.keep())


class _Trainer:
    def __init__(self, config: Config, broker: Broker, lease: Lease, record: Record) -> None:
        self._config, self._settings, self._broker, self._lease = config, config.trainer, broker, lease
        self._record, self._output = record, OutputFolder(config.output)
        self._journal, self._metrics = Journal(self._output), MetricsFile(self._output)
        self._failures = Failures(config.trainer.max_failed)
        self._shadows = Shadows([pool.name for pool in config.pools if pool.shadow], self._output.shadow)
        self._step = self._journal.last_step()

    async def run(self) -> None:
        broker, keys = self._broker, self._broker.keys
        self._record.save(self._output)
        await broker.create_groups(keys.training_groups(self._config.pools))
        await broker.call("HSET", keys.state, "id", self._record.id)
        await publish_settings(broker, self._config)
        # If Redis has lost the producer's position, it lost the prompts in flight too, and they go out again.
        await broker.call("HSETNX", keys.state, "admitted", self._step * self._settings.groups_per_step)
        if self._record.finished != self._step or self._step < self._settings.steps:
            # An earlier trainer's weights may be gone, so nobody is to use them while this one loads.
            await self._lease.publish(Progress(policy_version=self._step))
            newest = await broker.call("XREVRANGE", keys.scores, "+", "-", "COUNT", 1) if self._record.rescore else []
            self._intake = Intake(
                broker,
                self._is_wanted,
                self._shadows.add,
                newest[0][0] if newest else b"0-0",
                self._settings.max_failed,
            )
            trained = asyncio.Event()
            await together(self._train(trained), self._intake.serve(trained))
        await self._lease.publish(Progress(policy_version=self._step, phase="done"))
        await broker.call("XGROUP", "DESTROY", keys.trajectories, TRAINER)  # or clients' samples would pile up
        remove(self._output.weights)
        log.info("finished at step %d. The model is in %s", self._step, self._output.final)

    async def _train(self, trained: asyncio.Event) -> None:
        await self._restore()
        await self._publish()
        await self._evaluate_if_due()
        while self._step < self._settings.steps:
            await self._take_step()
            await self._evaluate_if_due()
        await self._lease.confirm()
        await compute(self._model.save_final)
        self._note(finished=self._step)
        trained.set()

    async def _restore(self) -> None:
        """Load the last checkpoint, and repeat the steps after it from the journal."""
        start, checkpoint = self._journal.checkpoint()

        def load() -> "ModelState":
            from trainer.state import ModelState  # importing torch is slow too

            return ModelState(self._config, checkpoint)

        if self._config.mode.colocate:
            await give_turn(self._broker, TRAIN)
        self._model = await compute(load)
        if self._step:
            log.warning(
                "resuming at step %d, of which %d are repeated from the journal", self._step, self._step - start
            )
        for step in range(start + 1, self._step + 1):
            began = time.monotonic()
            line = await self._learn(step, *await compute(self._journal.read, step, self._settings))
            if step not in self._metrics.trained:
                self._report(line | {"time/step": time.monotonic() - began, "time/wait": 0.0})

    async def _take_step(self) -> None:
        began, step, size = time.monotonic(), self._step + 1, self._settings.groups_per_step
        groups = await self._collect([("train", step, number) for number in range(self._step * size, step * size)])
        waited = time.monotonic() - began
        await self._accept(f"step {step}", groups)
        await compute(self._journal.write, step, groups, self._settings)
        self._step = step
        self._intake.acknowledge(groups)
        line = await self._learn(step, groups, self._settings)
        await self._publish()
        line |= self._shadows.log(step, groups)
        self._report(line | {"time/step": time.monotonic() - began, "time/wait": waited})
        if step % self._settings.checkpoint_every == 0:
            await compute(self._model.save_checkpoint, step)
            self._journal.forget_through(step)

    async def _collect(self, keys: Sequence[GroupKey]) -> list[Group]:
        if self._config.mode.colocate:
            await compute(self._model.move, False)
            await lend_device(self._broker, self._intake, keys, self._config.mode.taking_turns)
        return [await self._intake.group(key) for key in keys]

    async def _learn(self, step: int, groups: Sequence[Group], settings: TrainerSettings) -> Line:
        if self._config.mode.colocate:
            await give_turn(self._broker, TRAIN)
            await compute(self._model.move, True)
        batch = await compute(make_batch, groups)
        update = await compute(self._model.update, batch, settings)
        if batch.groups and not update.changed:
            log.warning("step %d changed nothing, because its gradient is not finite", step)
        return step_metrics(step, groups, batch) | update.metrics

    async def _publish(self) -> None:
        await self._lease.confirm()
        weights = await compute(self._model.publisher.write, self._step)
        phase: Literal["eval", "train"] = "eval" if self._is_evaluation_due() else "train"
        admitted = admit_until(self._step, self._settings)
        await self._lease.publish(
            Progress(policy_version=self._step, weights=weights, admit_until=admitted, phase=phase)
        )
        await compute(self._model.publisher.remove_old)

    async def _evaluate_if_due(self) -> None:
        """No other version is published meanwhile, so every answer comes from this one."""
        if not self._is_evaluation_due():
            return
        step = self._step
        [[first]] = await self._collect([("eval", step, 0)])
        groups = await self._collect([("eval", step, number) for number in range(first.trajectory.ticket.total)])
        await self._accept(f"the evaluation at step {step}", groups)
        await compute(write_answers, self._output, step, groups)
        self._report(eval_metrics(step, groups))
        self._intake.acknowledge(groups)

    def _is_evaluation_due(self) -> bool:
        done = self._step in self._metrics.evaluated
        return bool(self._config.data.eval) and is_evaluated(self._step, self._settings) and not done

    def _is_wanted(self, ticket: Ticket) -> bool:
        if ticket.kind == "eval":
            return ticket.step == self._step and self._is_evaluation_due()
        return ticket.kind == "train" and ticket.step > self._step

    async def _accept(self, what: str, groups: Sequence[Group]) -> None:
        """Stop if too many samples failed. They stay in Redis then, and the next trainer has them scored again."""
        await self._lease.confirm()
        verdict = self._failures.judge(what, groups)
        if (verdict is not None) != self._record.rescore:
            self._note(rescore=verdict is not None)
        if verdict is not None:
            raise RunError(verdict)

    def _note(self, **changes: object) -> None:
        self._record = self._record.model_copy(update=changes)
        self._record.save(self._output)

    def _report(self, line: Line) -> None:
        self._metrics.write(line)
        log.info("%s", describe(line))
