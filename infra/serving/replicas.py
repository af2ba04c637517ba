"""The replicas of a model, their health, and the choice between them."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.25, 10.0


@dataclass(eq=False)
class Replica:
    url: str
    in_flight: int = 0
    last_used: float = 0.0
    rests_until: float = 0.0
    backoff: float = _FIRST_BACKOFF
    trouble: str = ""
    probing: asyncio.Lock = field(default_factory=asyncio.Lock)
    last_probed: float = 0.0
    worked: bool = False

    def __post_init__(self) -> None:
        self.url = self.url.rstrip("/")

    def rest(self, trouble: str, seconds: float | None = None) -> None:
        """Requests that fail together lengthen the rest once."""
        now = time.monotonic()
        if seconds is None and now >= self.rests_until:
            seconds, self.backoff = self.backoff, min(2 * self.backoff, _LONGEST_BACKOFF)
        self.rests_until, self.trouble = max(self.rests_until, now + (seconds or 0)), f"{self.url} {trouble}"

    def answered(self) -> None:
        self.backoff = _FIRST_BACKOFF


@dataclass(slots=True)
class Route:
    """Keeps requests that start alike on one replica, for its prefix cache."""

    url: str = ""
    """The replica that had the last request. The router fills it in, and leaves it only when it is in trouble."""


def naive(replicas: Sequence[Replica], now: float) -> Replica | None:
    """The healthy replica with the fewest requests in flight."""
    healthy = [replica for replica in replicas if replica.rests_until <= now]
    return min(healthy, key=lambda replica: (replica.in_flight, replica.last_used), default=None)
