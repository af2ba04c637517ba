"""The lease that makes sure that a run has only one trainer."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path

from infra.errors import InputError, RunError
from infra.messages.codec import encode
from infra.messages.types import Progress, SampleMeta
from infra.output import atomically
from infra.settings.pools import Pool
from infra.streams.broker import Broker, as_script_args
from infra.streams.large_store import stored_groups

log = logging.getLogger(__name__)

_PROGRESS_ENTRIES_KEPT = 8


class TrainerLease:
    """A trainer's exclusive right to a run. It is a key in Redis that expires unless the trainer renews it.

    The trainer's owner id is also in a file of the output folder. If the key is gone, that file shows whether another
    trainer has taken over, or Redis has only lost its data.
    """

    def __init__(self, broker: Broker) -> None:
        self._broker, self._owner_id = broker, secrets.token_hex(8)
        self._owner_file: Path | None = None
        self.regained = 0
        """How often the lease was gone from Redis, and was acquired again."""

    async def __aenter__(self) -> "TrainerLease":
        if not await self._acquire():
            raise InputError("another trainer is at work on this run. Stop it, or choose another `run` and `output`")
        return self

    async def __aexit__(self, *_: object) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._run_script("release"), 1.0)

    def claim(self, path: Path) -> None:
        """Write the owner id to this file of the output folder."""
        with atomically(path) as draft:
            draft.write_text(self._owner_id)
        self._owner_file = path

    def fence(self) -> None:
        """Raises RunError if another trainer has claimed the output folder, as it may while this one is frozen."""
        if self._owner_file is None or not self._owner_file.exists() or self._owner_file.read_text() != self._owner_id:
            raise taken_over()

    async def keep(self) -> None:
        """Renew the lease for ever."""
        while True:
            await asyncio.sleep(self._broker.lease / 6)
            await self.confirm()

    async def confirm(self) -> None:
        """Renew the lease. Raises RunError if another trainer has taken over."""
        if await self._run_script("renew"):
            self.fence()
            if not await self._acquire():
                raise taken_over()
            self.regained += 1

    async def publish(self, progress: Progress) -> None:
        """Append to the stream `progress`. The script does so only while this trainer owns the run."""
        keys = self._broker.keys
        args = ["trainer", self._owner_id, self._owner_id, _PROGRESS_ENTRIES_KEPT, *as_script_args(encode(progress))]
        while await self._broker.script("append", [keys.progress, keys.state], args) != 1:
            await self.confirm()

    async def discard_large_values(self, is_needed: Callable[[SampleMeta], bool]) -> None:
        """Delete the large values of all groups that are not needed. The script does so only for the run's owner.

        This looks at every group in Redis, so it also deletes what a crash, or a loss of data, has left behind.
        """
        broker, keys = self._broker, self._broker.keys
        if fields := [field for field, meta in (await stored_groups(broker)).items() if not is_needed(meta)]:
            await broker.script("discard", [keys.large_values, keys.state], [self._owner_id, *fields])

    async def empty_redis(self, pools: Sequence[Pool]) -> None:
        """Delete all that Redis holds of the run, and keep the lease."""
        broker, cursor = self._broker, None
        await broker.call("DEL", *broker.keys.contents(pools))
        while cursor != b"0":  # Without their leases, clients notice that their samples are gone, and send them again.
            cursor = await broker.script("sweep", [broker.keys.state], [broker.keys.client("*"), cursor or 0])
        await self._run_script("acquire")

    async def _acquire(self) -> bool:
        """Waits for an earlier trainer's lease to expire. Returns False if that trainer renews its lease."""
        if first_expiry := await self._run_script("acquire"):
            log.warning("waiting up to %g s for the lease of an earlier trainer to end", self._broker.lease)
            while expiry := await self._run_script("acquire"):
                if expiry > first_expiry:
                    return False
                await asyncio.sleep(min(1.0, self._broker.lease / 6))
        return True

    async def _run_script(self, action: str) -> int:
        """Returns 0 on success. If `acquire` fails, the result is the time at which the other lease expires."""
        keys = self._broker.keys
        args = [action, self._owner_id, self._broker.lease_ms]
        return int(await self._broker.script("lease", [keys.lease, keys.state], args))


def taken_over() -> RunError:
    return RunError("another trainer has taken over this run")
