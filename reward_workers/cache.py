"""Results that are kept in Redis, for rewards that opt in. Failures are never kept."""

import hashlib
from collections.abc import Mapping, Sequence

from infra.messages.sample import Sample, essentials
from infra.messages.values import pack, unpack
from infra.streams.broker import Broker
from reward_workers.results import Result

_FORMAT = 1
_MAX_RESULT_BYTES = 16 * 2**10


class Cache:
    def __init__(self, broker: Broker, size: int) -> None:
        self._broker, self._size = broker, size

    @staticmethod
    def key(fingerprint: str, sample: Sample) -> bytes:
        """The step is left out, or nothing would ever be found in training."""
        return (
            hashlib.sha256(pack([_FORMAT, fingerprint, {**essentials(sample), "step": None}])).hexdigest()[:32].encode()
        )

    async def get(self, keys: Sequence[bytes]) -> list[Result | None]:
        found = await self._broker.call("HMGET", self._broker.keys.cache, *keys) if keys else []
        return [None if value is None else Result(*unpack(value)) for value in found]

    async def put(self, results: Mapping[bytes, Result]) -> None:
        values = {key: pack([result.value, result.metrics]) for key, result in results.items() if not result.error}
        if pairs := [item for pair in values.items() if len(pair[1]) <= _MAX_RESULT_BYTES for item in pair]:
            await self._broker.script(
                "cache", [self._broker.keys.cache, self._broker.keys.cache_order], [self._size, *pairs]
            )
