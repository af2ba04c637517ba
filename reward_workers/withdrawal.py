"""Takes back work that a reward worker holds and should not do.

There are two reasons. A client may have cancelled its samples. Or the worker has taken too many entries, because
earlier samples were much quicker, and its backlog would now make every other share wait.
"""

import asyncio
from collections.abc import Callable

from infra.streams.fair_consumer import FairConsumer
from reward_workers.hosting.pool_runners import PoolRunners

_CHECK_SECONDS = 0.25
_SURPLUS_SECONDS = 0.4  # How long an entry may wait in a worker that holds too many.
_NEGLIGIBLE_SECONDS = 0.05  # An entry is not returned once its rewards have spent more time on it than this.


async def keep_withdrawing(consumer: FairConsumer, room: Callable[[int], int], runners: PoolRunners) -> None:
    """Drop the consumer's cancelled entries and return its surplus, until cancelled. `room` is the handler's."""
    while True:
        await asyncio.sleep(_CHECK_SECONDS)
        await consumer.withdraw_cancelled()
        if withdrawn := {entry_id: work for entry_id, work in consumer.work.items() if work.is_withdrawn}:
            runners.drop_withdrawn()
            running = runners.running_work()  # Such an entry counts as held until its call ends.
            consumer.let_go([entry_id for entry_id, work in withdrawn.items() if work not in running])
        if (surplus := -room(len(consumer.held))) > 0 and (ids := _not_begun(consumer, runners)[-surplus:]):
            for entry_id in ids:
                consumer.work[entry_id].is_withdrawn = True
            runners.drop_withdrawn()  # Otherwise a reward could begin on an entry while Redis takes it back.
            await consumer.return_to_queues(ids)


def _not_begun(consumer: FairConsumer, runners: PoolRunners) -> list[bytes]:
    """Return the ids of the entries that have waited too long and can be returned at no real cost, oldest first."""
    only_queued = runners.queued_work() - runners.running_work()
    return [
        entry_id
        for entry_id in consumer.waiting_since(_SURPLUS_SECONDS)
        if (work := consumer.work[entry_id]) in only_queued and work.may_return and work.seconds < _NEGLIGIBLE_SECONDS
    ]
