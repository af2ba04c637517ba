"""The two ways in which weights get to the agent workers: through the output folder, or through a URL."""

import asyncio
import contextlib
import logging
import secrets
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from infra.coordination.outages import OutageNotices
from infra.output import OutputFolder
from infra.settings.config import Config
from infra.streams.broker import Broker
from infra.tasks import gather_or_cancel, race, run_in_background
from infra.weights.remote.bucket import Bucket
from infra.weights.remote.outages import despite_outages
from infra.weights.remote.uploader import Uploader, namespace_in
from infra.weights.store import open_weight_store

log = logging.getLogger(__name__)

_CHECK_REQUESTS_SECONDS = 0.5

WriteWeights = Callable[[Path], None]
"""A blocking function that writes a publication's files into an empty folder."""


class Delivery(Protocol):
    """A way to get publications to the agent workers. No method blocks the event loop or the model's thread."""

    async def send(self, version: int, write: WriteWeights) -> str:
        """Put a publication into the weight store, and return its id. This waits while the store is down."""

    async def serve(self) -> None:
        """Look after the store until cancelled."""

    async def clear(self) -> None:
        """Remove the publications of a finished run. The thread of a `send` that was cancelled ends first."""

    def close(self) -> None:
        """Remove the trainer's local files."""


def open_delivery(config: Config, broker: Broker, fence: Callable[[], None]) -> Delivery:
    """`fence` raises if another trainer has taken over, whose publications this one must not remove."""
    if url := config.trainer.weights_url:
        return UrlDelivery(Bucket(url.get_secret_value()), config, broker, fence)
    return FolderDelivery(config.output, fence)


class FolderDelivery:
    """Delivery through `weights/` in the output folder, which the agent workers and their servers must see."""

    def __init__(self, output: Path, fence: Callable[[], None]) -> None:
        self._store, self._fence = open_weight_store(output), fence
        self._sending = threading.Lock()

    async def send(self, version: int, write: WriteWeights) -> str:
        publication_id = f"{version:06d}-{secrets.token_hex(4)}"

        def send() -> None:
            with self._sending:
                with self._store.writing(publication_id) as folder:
                    write(folder)
                    self._fence()
                self._store.remove_old(publication_id)

        await run_in_background(send)
        return publication_id

    async def serve(self) -> None:
        await asyncio.Future()

    async def clear(self) -> None:
        def clear() -> None:
            with self._sending:
                self._store.clear()

        await run_in_background(clear)

    def close(self) -> None:
        pass


class UrlDelivery:
    """Delivery through `trainer.weights_url`. Each publication goes as a delta, and now and then as a full set too.

    A full set is uploaded beside the deltas, so it delays no announcement.
    """

    def __init__(self, bucket: Bucket, config: Config, broker: Broker, fence: Callable[[], None]) -> None:
        namespace = namespace_in(OutputFolder(config.output).weights_namespace)
        self._uploader = Uploader(bucket, namespace, config.trainer.weights_cache, fence)
        self._bucket, self._broker = bucket, broker
        self._notices = OutageNotices(broker, broker.keys.trainer_waiting)
        self._has_sent, self._is_down = asyncio.Event(), asyncio.Event()
        self._sending, self._full_set_lock = threading.Lock(), asyncio.Lock()

    async def send(self, version: int, write: WriteWeights) -> str:
        publication_id = self._uploader.new_id(version)

        def write_copy() -> None:
            with self._sending, self._uploader.writing(publication_id) as folder:
                write(folder)

        def upload() -> None:
            with self._sending:
                self._uploader.upload(publication_id)

        await run_in_background(write_copy)
        await self._patiently(upload)
        self._has_sent.set()
        return publication_id

    async def serve(self) -> None:
        await gather_or_cancel(self._notices.announce(), self._upload_full_sets())

    async def clear(self) -> None:
        """A store that is down does not keep a finished run from ending."""

        def remove_all() -> None:
            with self._sending:
                self._uploader.clear()

        async def clear() -> None:
            async with self._full_set_lock:
                await self._patiently(remove_all)

        self._is_down.clear()
        await race(clearing := asyncio.ensure_future(clear()), self._is_down.wait())
        if clearing.cancelled():
            log.warning("the weight store is down, so the run's weights stay in %s", self._uploader.location)

    def close(self) -> None:
        self._uploader.close()

    async def _upload_full_sets(self) -> None:
        """Upload a full set whenever one is due, or an agent worker has asked for one, and remove what it replaces."""
        key = self._broker.keys.full_set_wanted
        await self._broker.call("DEL", key)  # The first publication is a full set anyway.
        await self._has_sent.wait()
        while True:
            self._has_sent.clear()
            if (is_wanted := await self._broker.call("EXISTS", key)) or self._uploader.is_full_set_due:
                async with self._full_set_lock:
                    await self._patiently(self._uploader.upload_full_set)
                    if is_wanted:
                        await self._broker.call("DEL", key)
                    await self._patiently(self._uploader.remove_old_uploads)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_sent.wait(), _CHECK_REQUESTS_SECONDS)

    async def _patiently(self, work: Callable[[], None]) -> None:
        def on_outage(reason: str) -> None:
            self._is_down.set()
            self._notices.note(reason)

        await despite_outages(self._bucket, work, on_outage)
