"""Being a run's only trainer."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Iterable

from infra.errors import InputError, RunError
from infra.messages.codec import encode
from infra.messages.types import Progress
from infra.settings.pools import Pool
from infra.streams.broker import Broker, counted

log = logging.getLogger(__name__)

_PROGRESS_ENTRIES_KEPT = 8


class Lease:
    def __init__(self, broker: Broker) -> None:
        self._broker, self._token = broker, secrets.token_hex(8)

    async def __aenter__(self) -> "Lease":
        """Wait out the lease of an earlier trainer. Raises InputError if that one renews it."""
        if first_expiry := await self._act("acquire"):
            log.warning("waiting up to %g s for the lease of an earlier trainer to end", self._broker.lease)
            while expiry := await self._act("acquire"):
                if expiry != first_expiry:
                    raise InputError(
                        "another trainer is at work on this run. Stop it, or choose another `run` and `output`"
                    )
                await asyncio.sleep(min(1.0, self._broker.lease / 6))
        return self

    async def __aexit__(self, *_: object) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._act("release"), 1.0)

    async def keep(self) -> None:
        while True:
            await asyncio.sleep(self._broker.lease / 6)
            await self.confirm()

    async def confirm(self) -> None:
        """Raises RunError unless we are still the trainer."""
        if await self._act("renew"):
            raise _lost()

    async def publish(self, progress: Progress) -> None:
        keys = self._broker.keys
        args = ["trainer", self._token, self._token, _PROGRESS_ENTRIES_KEPT, *counted(encode(progress))]
        if not await self._broker.script("append", [keys.progress, keys.state], args):
            raise _lost()

    async def empty_redis(self, pools: Iterable[Pool]) -> None:
        """Delete all that Redis holds of the run, and stay its trainer."""
        await self._broker.call("DEL", *self._broker.keys.contents(pools))
        await self._act("acquire")

    async def _act(self, action: str) -> int:
        keys = self._broker.keys
        args = [action, self._token, int(self._broker.lease * 1000)]
        return int(await self._broker.script("lease", [keys.lease, keys.state], args))


def _lost() -> RunError:
    return RunError("another trainer has taken over this run, or Redis has lost its data. The same command resumes")
