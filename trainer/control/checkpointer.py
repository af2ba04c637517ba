"""Saving checkpoints and the final model."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from infra.output import commit, start_draft
from infra.settings.config import Config
from infra.tasks import StopSignal, race, run_blocking, run_in_background
from trainer.checkpoints.folders import CheckpointInfo
from trainer.checkpoints.run_state import RunState
from trainer.control.device import TrainerDevice
from trainer.engine.engine import Engine
from trainer.lease import TrainerLease
from trainer.reporting.metrics import Metrics

_REDIS_SECONDS_AFTER_A_STOP = 2.0

OnCheckpoint = Callable[[int], Awaitable[None]]
"""A function that is called with the step of each new checkpoint."""


class _Draft(NamedTuple):
    """A checkpoint whose tensors the engine is writing."""

    info: CheckpointInfo
    folder: Path
    written: Awaitable[None]


class Checkpointer:
    """The part of the trainer that saves checkpoints. They are written in the background, while `serve` runs.

    The journal keeps a checkpoint's steps until the checkpoint is on the disk, so a crash meanwhile loses nothing.
    """

    def __init__(
        self,
        config: Config,
        state: RunState,
        engine: Engine,
        device: TrainerDevice,
        lease: TrainerLease,
        stop: StopSignal,
        on_checkpoint: OnCheckpoint,
    ) -> None:
        self._settings, self._seed, self._state = config.trainer, config.seed, state
        self._engine, self._device, self._lease = engine, device, lease
        self._stop, self._on_checkpoint = stop, on_checkpoint
        self._drafts: asyncio.Queue[_Draft] = asyncio.Queue()
        self._last_begun = state.checkpoints.newest.step

    async def save_if_due(self, metrics: Metrics | None = None) -> None:
        """Begin a checkpoint if the run has reached a multiple of `checkpoint_every` since the last one.

        Pass the step's `metrics` if they are not yet in `metrics.jsonl`, so that a resume can still write them.
        """
        every = self._settings.checkpoint_every
        if self._state.step // every > self._last_begun // every:
            await self._begin(metrics, copy=True)

    async def save(self) -> None:
        """Save the current step, unless it is saved already, and wait until the checkpoint is on the disk."""
        if self._last_begun != self._state.step:
            await self._begin(None, copy=False)
        await self.wait_until_saved()

    async def wait_until_saved(self) -> None:
        await self._drafts.join()

    async def serve(self) -> None:
        """Finish each checkpoint that has been begun, until cancelled. Raises the error of one that fails."""
        state = self._state
        while True:
            draft = await self._drafts.get()
            await draft.written
            await run_in_background(state.checkpoints.finish, draft.folder, draft.info)
            await run_in_background(state.journal.delete_through, draft.info.step)
            await self._on_checkpoint(draft.info.step)
            self._drafts.task_done()

    async def save_final(self) -> None:
        """Save a last checkpoint and `final/`, and record that the run is finished."""
        await self.save()
        await self._prepare_to_write()
        final = self._state.output.final
        draft = await run_blocking(start_draft, final)
        await self._engine.save_final(draft)
        await run_blocking(commit, draft, final)
        self._state.update_record(finished=self._state.step)

    async def _begin(self, metrics: Metrics | None, *, copy: bool) -> None:
        """Have the engine write its tensors. Set `copy` if training goes on while they are written.

        This first waits for the last checkpoint, so memory holds only one copy.
        """
        state = self._state
        await self.wait_until_saved()
        await self._prepare_to_write()
        info = CheckpointInfo(step=state.step, seed=self._seed, position=state.position, line=metrics)
        folder = await run_in_background(state.checkpoints.begin, state.step)
        self._drafts.put_nowait(_Draft(info, folder, await self._engine.begin_checkpoint(folder, copy=copy)))
        self._last_begun = state.step

    async def _prepare_to_write(self) -> None:
        # Redis may be shutting down together with the trainer, and must not keep the checkpoint from being saved.
        await race(self._lease.confirm(), self._soon_after_a_stop())
        if self._settings.parallel == "fsdp":
            await self._device.take()  # Shards can be gathered only on their devices.

    async def _soon_after_a_stop(self) -> None:
        await self._stop.wait()
        await asyncio.sleep(_REDIS_SECONDS_AFTER_A_STOP)
