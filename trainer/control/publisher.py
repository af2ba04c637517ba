"""Giving the other roles the new weights, and admitting more prompts."""

from infra.messages.types import Progress
from infra.settings.schema import TrainerSettings
from infra.tasks import StopSignal
from trainer.batches.selection import admit_until
from trainer.checkpoints.run_state import RunState
from trainer.control.redis_state import RedisState
from trainer.engine.engine import Engine
from trainer.lease import TrainerLease


class Publisher:
    """The part of a step that writes the weights to the weight store, and announces the new policy version in Redis."""

    def __init__(
        self,
        settings: TrainerSettings,
        state: RunState,
        engine: Engine,
        redis: RedisState,
        lease: TrainerLease,
        stop: StopSignal,
    ) -> None:
        self._settings, self._state, self._engine = settings, state, engine
        self._redis, self._lease, self._stop = redis, lease, stop
        self._publication_id = ""

    async def publish(self) -> None:
        """Publish the current step's weights, unless the trainer is about to stop."""
        if not self._stop.is_set():
            await self._lease.confirm()
            self._publication_id = await self._engine.publish(self._state.step)
            await self.announce()

    async def announce(self, replacements: int = 0) -> None:
        """Tell the other roles where the run stands. `replacements` counts the groups that the next step drops."""
        state = self._state
        dropped = state.dropped + replacements
        progress = Progress(
            policy_version=state.step,
            weights=self._publication_id,
            admit_until=admit_until(state.step, dropped, self._settings),
            dropped=dropped,
            stragglers=state.position.stragglers,
            used_until=state.position.end if state.position.stragglers else 0,
            phase="eval" if state.is_evaluation_due else "train",
        )
        await self._redis.announce(progress)
