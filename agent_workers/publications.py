"""Following the weights that the trainer publishes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path

from agent_workers.downloads import Downloads
from infra.coordination.agreement import check_agreement
from infra.coordination.progress import follow_progress, latest_progress
from infra.errors import RunError
from infra.messages.types import Progress
from infra.settings.config import Config
from infra.settings.fixed import SAMPLING_KEYS
from infra.streams.broker import Broker
from infra.tasks import gather_or_cancel, race
from infra.weights.remote.bucket import Bucket
from infra.weights.remote.downloader import Downloader
from infra.weights.remote.manifest import version_of
from infra.weights.store import check_weight_store, open_weight_store

_MUST_AGREE = ("scoring.mode", "rollout.backend", "trainer.weights_url", *(f"rollout.{key}" for key in SAMPLING_KEYS))


class Publications:
    """An agent worker's view of the trainer's publications: which is the newest, and where its files are.

    The trainer announces each publication in a `Progress` message, whose field `weights` is the publication id. With
    `trainer.weights_url`, a backend learns of a publication only when its local copy is ready, and samples with the
    earlier weights until then.
    """

    def __init__(self, config: Config, broker: Broker, on_outage: Callable[[str], None]) -> None:
        self._config, self._broker, self._on_outage = config, broker, on_outage
        self._folder = open_weight_store(config.output)
        url, cache = config.trainer.weights_url, config.trainer.weights_cache
        self._downloader = Downloader(Bucket(url.get_secret_value()), cache) if url else None
        self._announced = Progress(policy_version=0)
        self._restarts = 0
        self._must_download, self._changed = asyncio.Event(), asyncio.Event()
        self.latest = self._announced
        """The last announcement whose weights can be read. Its `weights` is empty before the first publication."""

    async def check(self) -> None:
        """Raise InputError for a mistake in the settings of the weight store."""
        if outage := await check_weight_store(self._config.trainer, for_writing=False):
            self._on_outage(outage)

    async def follow(self) -> None:
        """Keep `latest` up to date until cancelled. The first publication starts a check of the trainer's settings."""
        downloading = [self._download(self._downloader)] if self._downloader else []
        await gather_or_cancel(self._follow_announcements(), *downloading)

    async def wait_for_version(self, policy_version: int) -> Progress:
        """Wait until there are weights of this policy version or a later one, and return the newest announcement."""
        while not self.latest.weights or self.latest.policy_version < policy_version:
            await self._changed.wait()
        return self.latest

    async def wait_for_change(self, progress: Progress) -> None:
        """Wait until the trainer has announced something other than `progress`."""
        while self.latest == progress:
            await self._changed.wait()

    async def may_replace(self, served_id: str, progress: Progress) -> bool:
        """Return whether a server that has the publication `served_id` should load the weights of `progress`.

        Another worker may have seen the next announcement first, and a server must not go back. But weights that are
        newer than the server's are loaded even while the next are downloaded, or a slow download would starve it.
        """
        if self._downloader and version_of(served_id) < version_of(progress.weights):
            return True
        return await self._is_current(progress)

    @contextlib.asynccontextmanager
    async def reading(self, progress: Progress) -> AsyncIterator[Path]:
        """Yield a local folder with the announced weights. Raises FileNotFoundError if the store lacks them."""
        with contextlib.ExitStack() as stack:
            reading = (self._downloader or self._folder).reading(progress.weights)
            yield await asyncio.to_thread(stack.enter_context, reading)

    async def check_missing_weights(self, progress: Progress) -> None:
        """Handle weights that `reading` has not found. A local copy is made again.

        For the output folder, this raises RunError, unless the trainer is dead or has published newer weights. A Redis
        that has lost its last writes announces old weights, until the trainer publishes again.
        """
        if self._downloader:
            if self.latest == progress:
                self._set_latest(Progress(policy_version=progress.policy_version))
                self._must_download.set()
            return
        await race(self.wait_for_change(progress), asyncio.sleep(self._broker.lease if self._broker.reconnects else 0))
        if await self._broker.call("EXISTS", self._broker.keys.lease) and await self._is_current(progress):
            location = self._folder.location(progress.weights)
            advice = "The trainer must share that folder, or publish to trainer.weights_url"
            raise RunError(f"there are no weights in {location}. {advice}")

    async def _is_current(self, progress: Progress) -> bool:
        """Ask Redis whether this is still the last announcement."""
        return await latest_progress(self._broker) == progress

    def _is_newest(self, publication_id: str) -> bool:
        return self._announced.weights == publication_id

    async def _follow_announcements(self) -> None:
        async for progress in follow_progress(self._broker):
            if progress.weights and not self._announced.weights:
                await check_agreement(self._broker, self._config, _MUST_AGREE)
            if not progress.weights or progress.policy_version < self._announced.policy_version:
                self._restarts += 1  # The run may have gone back, so the weights announced before must not be used.
                self.latest = Progress(policy_version=progress.policy_version)
            self._announced = progress
            if self._downloader and progress.weights not in ("", self.latest.weights):
                self._must_download.set()
            else:
                self._set_latest(progress)

    async def _download(self, downloader: Downloader) -> None:
        """Download the newest announced weights whenever they change. Those announced meanwhile are skipped."""
        downloads = Downloads(downloader, self._broker, self._on_outage)
        try:
            while True:
                await self._must_download.wait()
                self._must_download.clear()
                progress, restarts = self._announced, self._restarts
                if not progress.weights:
                    continue
                if not await downloads.download(progress.weights, partial(self._is_newest, progress.weights)):
                    self._must_download.set()
                elif restarts == self._restarts:
                    self._set_latest(self._announced if self._is_newest(progress.weights) else progress)
        finally:
            downloader.close()

    def _set_latest(self, progress: Progress) -> None:
        self.latest = progress
        self._changed.set()
        self._changed = asyncio.Event()
