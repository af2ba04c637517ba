"""Following the weights that the trainer publishes."""

import asyncio
from pathlib import Path

from infra.errors import RunError
from infra.messages.types import Progress
from infra.output import OutputFolder
from infra.settings.config import Config
from infra.settings.fixed import SAMPLING
from infra.streams.agreement import check_agreement
from infra.streams.broker import Broker
from infra.streams.progress import follow_progress, latest_progress
from infra.tasks import race

_MUST_AGREE = ("scoring.mode", "rollout.backend", *(f"rollout.{key}" for key in SAMPLING))


class Publications:
    def __init__(self, config: Config, broker: Broker) -> None:
        self._config, self._broker = config, broker
        self.latest, self._changed = Progress(policy_version=0), asyncio.Event()

    async def follow(self) -> None:
        async for progress in follow_progress(self._broker):
            if progress.weights and not self.latest.weights:
                await check_agreement(self._broker, self._config, _MUST_AGREE)
            self.latest, changed, self._changed = progress, self._changed, asyncio.Event()
            changed.set()

    async def newest(self, at_least: int = 0) -> Progress:
        """Wait until there are weights of that version or a later one."""
        while not self.latest.weights or self.latest.policy_version < at_least:
            await self._changed.wait()
        return self.latest

    async def after(self, progress: Progress) -> None:
        """Wait until something else has been published."""
        while self.latest == progress:
            await self._changed.wait()

    async def is_current(self, progress: Progress) -> bool:
        """Asks Redis, since another worker may have heard of the next version first."""
        return await latest_progress(self._broker) == progress

    def folder(self, progress: Progress) -> Path:
        return OutputFolder(self._config.output).weights / progress.weights

    async def check_is_outdated(self, progress: Progress) -> None:
        """For weights whose folder is missing. Raises RunError unless their trainer is dead or has moved on.

        A Redis that has lost its last writes shows old weights, until the trainer publishes again.
        """
        await race(self.after(progress), asyncio.sleep(self._broker.lease if self._broker.reconnects else 0))
        if await self._broker.call("EXISTS", self._broker.keys.lease) and await self.is_current(progress):
            raise RunError(f"there are no weights in {self.folder(progress)}. The trainer must share that folder")
