"""Setting Redis up for the run, and doing so again when Redis has lost some or all of its data.

A restart or a failover takes Redis back to an earlier state, in which every entry is either pending or has its result.
So the trainer only has to restore the run's id, settings, consumer groups, position and progress, and then to read its
pending entries again.
"""

import asyncio
import logging

from infra.coordination.agreement import publish_settings
from infra.coordination.progress import latest_progress
from infra.messages.types import Progress
from infra.settings.config import Config
from infra.streams.broker import Broker
from infra.streams.keys import POOL, SHADOW, TRAINER
from trainer.batches.reader import GroupReader
from trainer.checkpoints.run_state import RunState
from trainer.lease import TrainerLease, taken_over

log = logging.getLogger(__name__)

_LONGEST_CHECK_INTERVAL = 5.0


class RedisState:
    """What the trainer maintains in Redis: the run's id and settings, the consumer groups, and the progress."""

    def __init__(self, config: Config, broker: Broker, lease: TrainerLease, state: RunState) -> None:
        self._config, self._broker, self._lease, self._state = config, broker, lease, state
        self._progress: Progress | None = None
        self._announcing = asyncio.Lock()
        self._regained_at_set_up = self._reconnects_at_set_up = 0

    async def set_up(self) -> None:
        broker, keys, record = self._broker, self._broker.keys, self._state.record
        self._regained_at_set_up, self._reconnects_at_set_up = self._lease.regained, broker.reconnects
        await broker.call("HSETNX", keys.state, "id", record.id)
        if await broker.call("HGET", keys.state, "id") not in (None, record.id.encode()):
            raise taken_over()
        await broker.create_groups(keys.training_groups(self._config.pools))
        await self._remove_former_pools()
        await publish_settings(broker, self._config, record.data)
        await self._restore_producer_position()

    async def announce(self, progress: Progress) -> None:
        async with self._announcing:
            self._progress = progress
            await self._restore_producer_position()
            await self._lease.publish(progress)

    async def finish(self) -> None:
        """Announce that the run is done, and remove the trainer's consumer group.

        An abandoned consumer group would keep Redis from trimming the samples that clients send later. The group stays
        only if it has untrained rollouts, as after `trainer.steps` was lowered, because a resumed run can use those.
        """
        broker, keys = self._broker, self._broker.keys
        await self.announce(Progress(policy_version=self._state.step, phase="done"))
        await self._lease.discard_large_values(self._state.needs)
        if int(await broker.call("HGET", keys.state, "admitted") or 0) <= self._state.position.watermark:
            await broker.call("XGROUP", "DESTROY", keys.trajectories, TRAINER)

    async def repair_after_data_loss(self, reader: GroupReader) -> None:
        """Check Redis every few seconds, for ever. Set it up again after a loss of data or of the connection."""
        while True:
            await asyncio.sleep(min(self._broker.lease / 6, _LONGEST_CHECK_INTERVAL))
            await self._lease.confirm()
            await self._lease.discard_large_values(self._state.needs)
            await reader.reset_if_redis_lost_entries()
            async with self._announcing:
                is_behind = await latest_progress(self._broker) != self._progress
                if self._lease.regained != self._regained_at_set_up or is_behind:
                    log.warning("Redis has lost data. Its groups are rebuilt, and the lost prompts go out again")
                elif self._broker.reconnects == self._reconnects_at_set_up:
                    continue
                await self.set_up()
                reader.reset()
                await self._lease.publish(self._progress or Progress(policy_version=0))

    async def _restore_producer_position(self) -> None:
        """If Redis has lost the producer's position, set it to the first prompt that has not been trained on."""
        broker, keys, position = self._broker, self._broker.keys, self._state.position.watermark
        while int((admitted := await broker.call("HGET", keys.state, "admitted") or b"") or 0) < position:
            await self._lease.confirm()
            await broker.script("append", [keys.prompts, keys.state], ["admitted", admitted, position, 0])

    async def _remove_former_pools(self) -> None:
        """Remove the consumer groups of pools that are no longer in the config, since they would block trimming."""
        keys, pools = self._broker.keys, self._config.pools
        wanted = {group for _, group in keys.scoring_groups(pools)}
        for info in await self._broker.groups_of(keys.trajectories) if pools else ():
            name = info[b"name"].decode()
            if name.startswith((POOL, SHADOW)) and name not in wanted:
                await self._broker.call("XGROUP", "DESTROY", keys.trajectories, name)
