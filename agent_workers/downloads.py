"""Getting publications from `trainer.weights_url`, whatever is missing there or goes wrong on the way."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from infra.coordination.progress import latest_progress
from infra.errors import RunError
from infra.streams.broker import Broker
from infra.weights.remote.downloader import Downloader, WeightsMissing
from infra.weights.remote.outages import despite_outages

log = logging.getLogger(__name__)

_MOST_REQUESTS = 3
_REQUEST_EXPIRY_SECONDS = 3600
_RECHECK_SECONDS = 0.1
_QUIET_RECHECKS = 50  # A shorter wait for a full set is not reported as a pause.


class Downloads:
    """An agent worker's downloads. If the store cannot give a publication, the trainer is asked for a full set."""

    def __init__(self, downloader: Downloader, broker: Broker, on_outage: Callable[[str], None]) -> None:
        self._downloader, self._broker, self._on_outage = downloader, broker, on_outage
        self._asked_for, self._answers = "", 0

    async def download(self, publication_id: str, is_newest: Callable[[], bool]) -> bool:
        """Make a local copy, and return whether that has worked. If not, try again with the newest publication.

        This waits while the store is down. Raises RunError if the trainer's full sets do not help.
        """
        download = partial(self._downloader.download, publication_id, is_newest)
        try:
            if not await despite_outages(self._downloader.bucket, download, self._on_outage):
                return False
        except WeightsMissing as error:
            await self._ask_for_a_full_set(publication_id, str(error))
            return False
        self._answers = 0
        return True

    async def _ask_for_a_full_set(self, publication_id: str, problem: str) -> None:
        """Ask the trainer, and wait for its answer, which is to delete the request."""
        if not (progress := await latest_progress(self._broker)) or not progress.weights:
            await asyncio.sleep(_RECHECK_SECONDS)  # The trainer has finished or restarted, and has emptied the store.
            return
        if publication_id != self._asked_for:
            self._asked_for, self._answers = publication_id, 0
        if self._answers == _MOST_REQUESTS:
            raise RunError(
                f"{problem}, although the trainer has uploaded its weights again. "
                "trainer.weights_url must name the same place here as in the trainer"
            )
        log.warning("%s. Asking the trainer for a full set of weights", problem)
        broker, key = self._broker, self._broker.keys.full_set_wanted
        reconnects, rechecks = broker.reconnects, 0
        await broker.call("SET", key, publication_id, "EX", _REQUEST_EXPIRY_SECONDS)
        while await broker.call("EXISTS", key):
            await asyncio.sleep(_RECHECK_SECONDS)
            if (rechecks := rechecks + 1) > _QUIET_RECHECKS:
                self._on_outage(f"an agent worker waits for the trainer to upload a full set of weights: {problem}")
        self._answers += broker.reconnects == reconnects  # Otherwise Redis may have lost the request.
