"""Following what the trainer publishes, with blocking reads."""

from collections.abc import AsyncIterator

from infra.errors import RunError
from infra.messages.codec import BadEntry, Fields, decode
from infra.messages.types import Progress
from infra.streams.broker import Broker, as_dict


async def latest_progress(broker: Broker) -> Progress | None:
    newest = await broker.call("XREVRANGE", broker.keys.progress, "+", "-", "COUNT", 1)
    return _decode(broker, as_dict(newest[0][1])) if newest else None


async def follow_progress(broker: Broker) -> AsyncIterator[Progress]:
    """Yield the current progress once there is any, and then the newest after each change."""
    last_id = b"0"
    while True:
        if entries := await broker.read_after(broker.keys.progress, last_id):
            last_id, fields = entries[-1]
            yield _decode(broker, fields)


async def wait_until_done(broker: Broker, steps: int) -> None:
    async for progress in follow_progress(broker):
        if progress.phase == "done" and progress.policy_version >= steps:
            return


def _decode(broker: Broker, fields: Fields) -> Progress:
    try:
        return decode(Progress, fields)
    except BadEntry as error:
        raise RunError(f"{broker.keys.progress} cannot be read: {error}") from error
