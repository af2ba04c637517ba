"""The limit on what one team may have in one server at a time."""

from collections.abc import Iterator
from contextlib import contextmanager

from rewardstream.server.refusals import RefusedRequest

MAX_TEAM_BYTES = 256 * 2**20
"""The most bytes that the bodies of a team's open requests may have together."""

_RETRY_SECONDS = 1


class Allowance:
    """A count of the samples, or of the bytes, in a team's open requests, with its limit."""

    def __init__(self, limit: int, unit: str) -> None:
        self.limit = limit
        self.used = 0
        self._unit = unit

    @contextmanager
    def reserve(self) -> Iterator["Reservation"]:
        """Yield an empty reservation for one request, and give back what it holds when the block ends."""
        reservation = Reservation(self)
        try:
            yield reservation
        finally:
            self.used -= reservation.size

    def check_size(self, size: int) -> None:
        """Raise RefusedRequest if a request of this size would not fit even by itself."""
        if size > self.limit:
            raise RefusedRequest(
                413, f"a request may have {self.limit:,} {self._unit}. Split this one between two groups"
            )

    def check_room(self, size: int, held: int = 0) -> None:
        """Raise RefusedRequest unless there is room now for a request of this size, which holds `held` already."""
        self.check_size(size)
        if self.used - held + size > self.limit:
            raise RefusedRequest(
                429,
                f"your team has {self.used - held:,} {self._unit} in open requests, and the limit is {self.limit:,}",
                headers={"Retry-After": str(_RETRY_SECONDS)},
            )


class Reservation:
    """The part of an allowance that one request holds."""

    def __init__(self, allowance: Allowance) -> None:
        self.size = 0
        self._allowance = allowance

    def grow_to(self, size: int) -> None:
        """Hold at least `size`, or raise RefusedRequest."""
        if size > self.size:
            self._allowance.check_room(size, self.size)
            self._allowance.used += size - self.size
            self.size = size
