"""Waiting for the groups of the next step or evaluation."""

import asyncio
import contextlib
import time
from collections.abc import Coroutine, Iterable, Sequence
from itertools import takewhile
from typing import Any, TypeVar

from infra.settings.config import Config
from infra.streams.broker import Broker
from infra.tasks import StopSignal, race
from trainer.batches.failures import FailureCheck, TooManyFailures
from trainer.batches.groups import Batch, Group
from trainer.batches.join import GroupKey
from trainer.batches.position import Admission
from trainer.batches.reader import GroupReader
from trainer.batches.selection import admit_until, choose_batch, is_droppable
from trainer.batches.waits import WaitMeter
from trainer.checkpoints.run_state import RunState
from trainer.control.device import TrainerDevice
from trainer.control.publisher import Publisher
from trainer.lease import TrainerLease

_MEASURE_EVERY_SECONDS = 0.25

T = TypeVar("T")


class StopRequested(Exception):
    """The exception that ends the loop when the trainer is asked to stop while it waits for groups."""


class BatchSource:
    """The source of the training loop's batches. It waits for scored groups, and checks them for failures."""

    def __init__(
        self,
        config: Config,
        broker: Broker,
        state: RunState,
        reader: GroupReader,
        publisher: Publisher,
        device: TrainerDevice,
        lease: TrainerLease,
        stop: StopSignal,
        waits: WaitMeter,
    ) -> None:
        self._settings, self._rollout = config.trainer, config.rollout
        self._broker, self._state, self._reader = broker, state, reader
        self._waits = waits
        self._publisher, self._device, self._lease, self._stop = publisher, device, lease, stop
        self._failures = FailureCheck(self._settings.max_failed)
        self._droppable: dict[int, tuple[Group, bool]] = {}

    async def take(self) -> Batch:
        """Waits until `choose_batch` is ready, and returns its groups as the next step's batch."""
        batch = await self._unless_stopped(self._next_batch())
        await self._check_for_failures("train", batch.step, batch.groups, is_typical=self._failures_are_typical())
        await self._record_data_digest()
        return batch

    async def commit(self, batch: Batch) -> None:
        """Write the batch to the journal, and only then let Redis forget it. From here on, the step cannot be lost."""
        await self._state.advance(batch)
        await self.acknowledge(batch.groups)

    async def take_evaluation(self) -> list[Group]:
        """Waits for all groups of the current step's evaluation, and returns them."""
        step = self._state.step
        [first] = await self._unless_stopped(self._wait_for([("eval", step, 0)]))
        keys = [("eval", step, number) for number in range(first[0].trajectory.meta.total)]
        groups = await self._unless_stopped(self._wait_for(keys))
        await self._check_for_failures("eval", step, groups)
        return groups

    async def acknowledge(self, groups: Sequence[Group]) -> None:
        """Let Redis forget groups that are now on the disk."""
        self._reader.acknowledge(groups)
        await self._lease.discard_large_values(self._state.needs)

    async def _next_batch(self) -> Batch:
        state, settings, reader = self._state, self._settings, self._reader
        replacements = 0
        while True:
            limit = admit_until(state.step, state.dropped + replacements, settings)
            admitted = _keys(takewhile(limit.__gt__, state.position.unused()))
            await self._device.lend_until_complete(reader, admitted)
            finished = {number: droppable for number, droppable in self._finished_prompts().items() if number < limit}
            choice = choose_batch(state.position, state.step, finished, settings)
            if len(choice.dropped) != replacements:
                replacements = len(choice.dropped)
                await self._publisher.admit_replacements(replacements)
                continue
            if not choice.is_ready:
                await self._wait_for_more(admitted, len(finished) - replacements >= settings.groups_per_step)
                continue
            prompts = sorted([*choice.kept, *choice.dropped])
            groups = await reader.groups(_keys(prompts))
            # A group can be too stale only if the settings or the rewards have changed since its prompt was admitted.
            if not groups or reader.regenerate_stale(groups, state.step - settings.max_staleness):
                continue
            may_yet_stop = self._failures.are_too_many(groups) and not self._failures_are_typical()
            if may_yet_stop and not all(key in reader.finished for key in admitted):
                await self._wait_for_more(admitted, has_enough_groups=False)
                continue
            dropped = [prompts.index(number) for number in choice.dropped]
            position = state.position.after(prompts, Admission(limit, state.step))
            return Batch(state.step + 1, groups, dropped, position, settings, self._rollout.max_new_tokens)

    def _failures_are_typical(self) -> bool:
        """Returns whether a step with too many failures stands for the data, and must stop the run.

        Out of order, a step may have gathered the failures of several: errors end first, and time-outs end last.
        """
        settings = self._settings
        return settings.takes_prompts_in_order or self._failures.are_too_many_in_order(
            self._finished_groups(), settings.groups_per_step
        )

    def _finished_groups(self) -> dict[int, Group]:
        return {number: group for (kind, _, number), group in self._reader.finished.items() if kind == "train"}

    def _finished_prompts(self) -> dict[int, bool]:
        """Returns whether each finished group is droppable. That is worked out only once for each group."""
        known, self._droppable = self._droppable, {}
        for number, group in self._finished_groups().items():
            is_known = number in known and known[number][0] is group
            self._droppable[number] = known[number] if is_known else (group, is_droppable(group, self._settings))
        return {number: droppable for number, (_, droppable) in self._droppable.items()}

    async def _wait_for_more(self, admitted: Sequence[GroupKey], has_enough_groups: bool) -> None:
        """Wait until another group has finished, but only for a moment, and record what the wait was for."""
        reader, began, before = self._reader, time.monotonic(), self._reader.completions
        scored = sum(reader.scored_counts.get(key, 0) for key in admitted)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_MEASURE_EVERY_SECONDS):
                await reader.wait_until(lambda: reader.completions != before)
        scored_share = scored / (len(admitted) * self._rollout.group_size)
        self._waits.add(time.monotonic() - began, scored_share, has_enough_groups)

    async def _wait_for(self, keys: Sequence[GroupKey]) -> list[Group]:
        while True:
            await self._device.lend_until_complete(self._reader, keys)
            if groups := await self._reader.groups(keys):
                return groups

    async def _unless_stopped(self, waiting: Coroutine[Any, Any, T]) -> T:
        task = asyncio.ensure_future(waiting)
        await race(task, self._stop.wait())
        if self._stop.is_set():
            raise StopRequested
        return task.result()

    async def _check_for_failures(self, kind: str, step: int, groups: Sequence[Group], is_typical: bool = True) -> None:
        await self._lease.confirm()
        batch_name = f"step {step}" if kind == "train" else f"the evaluation at step {step}"
        reason = self._failures.reason_to_stop(batch_name, groups, is_typical)
        if (reason is not None) != self._state.record.rescore:
            self._state.update_record(rescore=reason is not None)
        if reason is not None:
            raise TooManyFailures(reason, kind, step, groups)

    async def _record_data_digest(self) -> None:
        """Copy the digest of the prompts from Redis to the run record, so that a resume on other data is refused."""
        if not self._state.record.data:
            digest = await self._broker.call("HGET", self._broker.keys.state, "data")
            self._state.update_record(data=(digest or b"").decode())


def _keys(prompts: Iterable[int]) -> list[GroupKey]:
    return [("train", 0, number) for number in prompts]
