"""Giving the other roles the new weights, and admitting more prompts."""

import asyncio
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from infra.messages.types import Progress
from infra.settings.schema import TrainerSettings
from infra.tasks import StopSignal
from trainer.batches.selection import admit_until
from trainer.checkpoints.run_state import RunState
from trainer.control.delivery import Delivery
from trainer.control.redis_state import RedisState
from trainer.engine.engine import Engine
from trainer.lease import TrainerLease

if TYPE_CHECKING:  # This imports torch.
    from trainer.engine.weights.writer import WeightsCopy


class _Announcement(NamedTuple):
    """An announcement that waits for its turn."""

    progress: Progress
    weights: "WeightsCopy | None"
    """The weights to deliver first, or None if they are those of the announcement before."""


class Publisher:
    """The part of the trainer that sends the weights to the weight store, and announces each policy version in Redis.

    A step only copies the weights. `serve` does the rest in the background, and announces a version, with the prompts
    that it admits, once its weights are in the store. If the store is slower than the steps, versions are skipped.
    """

    def __init__(
        self,
        settings: TrainerSettings,
        state: RunState,
        engine: Engine,
        delivery: Delivery,
        redis: RedisState,
        lease: TrainerLease,
        stop: StopSignal,
    ) -> None:
        self._settings, self._state, self._engine, self._delivery = settings, state, engine, delivery
        self._redis, self._lease, self._stop = redis, lease, stop
        self._waiting: _Announcement | None = None
        self._has_work = asyncio.Event()

    async def publish(self) -> None:
        """Begin to publish the current step's weights, unless no sample will come from them."""
        if self._stop.is_set() or not (self._state.has_steps_left or self._state.is_evaluation_due):
            return
        superseded, self._waiting = self._waiting, None
        if superseded and superseded.weights:
            superseded.weights.discard()
        self._queue(await self._engine.copy_weights(), replacements=0)

    async def admit_replacements(self, count: int) -> None:
        """Admit prompts in place of the groups that the next step drops."""
        if not self._stop.is_set():  # After a stop, the current step's weights may not have been published.
            self._queue(self._waiting.weights if self._waiting else None, count)

    async def serve(self) -> None:
        """Deliver and announce what has been published, until cancelled. Raises the error of a delivery that fails."""
        publication_id = ""
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            announcement, self._waiting = self._waiting, None
            if announcement is None:
                continue
            progress, weights = announcement
            if weights:
                await self._lease.confirm()
                publication_id = await self._delivery.send(progress.policy_version, weights.write)
            await self._redis.announce(replace(progress, weights=publication_id))

    def _queue(self, weights: "WeightsCopy | None", replacements: int) -> None:
        """Make the run's present state the next announcement, in place of any that is still waiting."""
        state = self._state
        dropped = state.dropped + replacements
        progress = Progress(
            policy_version=state.step,
            admit_until=admit_until(state.step, dropped, self._settings),
            dropped=dropped,
            stragglers=state.position.stragglers,
            used_until=state.position.end if state.position.stragglers else 0,
            phase="eval" if state.is_evaluation_due else "train",
        )
        self._waiting = _Announcement(progress, weights)
        self._has_work.set()
