"""Decides whose entries a reward worker takes next, so that every share gets the same part of the worker's time.

A share is a team, a client without a team, or the run's own samples. The method is start-time fair queueing: each
share has a clock that counts the reward time that it has used, and the share whose clock is furthest behind goes next.
"""

import heapq
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import quote

_OVERHEAD_SECONDS = 0.001  # What an entry costs beside its rewards. It evens out the noise in very short calls.


def client_id(team: str, token: str) -> str:
    """Return the id of a client that has a lease. Its entries carry the id, and so the team, in the field `reply`.

    >>> client_id("R&D", "5f3a"), share_of(b"R%26D@5f3a"), share_of(b"@5f3a")
    ('R%26D@5f3a', b'R%26D', b'@5f3a')
    """
    return f"{quote(team, safe='', errors='backslashreplace')}@{token}"


def share_of(client: bytes) -> bytes:
    """Return the share of the client with this id. A run's own entries have no client, and their share is empty."""
    return client.partition(b"@")[0] or client


@dataclass(slots=True, eq=False)
class EntryWork:
    """The state of the work on one entry, which the worker's consumer and its rewards' queues share."""

    fields: Mapping[bytes, bytes] = field(default_factory=dict)
    """The entry's fields."""
    may_return: bool = False
    """Whether the entry may go back to its queue. An entry that was taken over may not, or it would lose its count."""
    charged: float = 0.0
    """The seconds that the entry's share was charged in advance. It is 0 if the entry did not come from a queue."""
    seconds: float = 0.0
    """The time that the rewards have spent on the entry so far."""
    is_withdrawn: bool = False
    """Whether the entry was cancelled or returned. No further call is made for it, and no result is published."""

    @property
    def share(self) -> bytes:
        return share_of(self.fields.get(b"reply", b""))


@dataclass(slots=True)
class _Account:
    """One share's use of the worker."""

    clock: float
    estimate: float
    """A moving average of the seconds that one of the share's entries takes."""


class ShareLedger:
    """One worker's record of the time that each share has used. A share that was idle gets no credit for that time.

    An entry is charged at an estimate when it is taken, and the charge is corrected when its real cost is known.

        >>> ShareLedger().divide({b"flood": 2000, b"other flood": 500, b"single": 1}, room=7)
        Counter({b'other flood': 3, b'flood': 3, b'single': 1})
    """

    def __init__(self) -> None:
        self._accounts: dict[bytes, _Account] = {}
        self._waiting: set[bytes] = set()
        self._now = 0.0
        """The clock of the share that was served last. A share that begins to wait starts no earlier."""
        self._estimate = _OVERHEAD_SECONDS

    def divide(self, queues: Mapping[bytes, int], room: int) -> Counter[bytes]:
        """Given the length of each share's queue, return how many entries to take from each, up to `room` in all."""
        self._accounts = {
            share: account
            for share, account in self._accounts.items()
            if share in queues or (queues and account.clock > self._now)
        }
        for share in queues.keys() - self._waiting:
            account = self._accounts.setdefault(share, _Account(self._now, self._estimate))
            account.clock = max(account.clock, self._now)
        self._waiting = set(queues)

        chosen: Counter[bytes] = Counter()
        line = sorted((self._accounts[share].clock, length, share) for share, length in queues.items())
        while line and room:
            clock, length, share = heapq.heappop(line)
            chosen[share] += 1
            room -= 1
            if length > 1:
                heapq.heappush(line, (clock + self._accounts[share].estimate, length - 1, share))
        return chosen

    def charge(self, share: bytes) -> float:
        """Charge a share for an entry that was taken from its queue, and return the seconds that were charged."""
        account = self._accounts[share]
        self._now = max(self._now, account.clock)
        account.clock += account.estimate
        return account.estimate

    def settle(self, share: bytes, charged: float, seconds: float | None) -> None:
        """Correct an entry's charge, given the `seconds` that its rewards took. None means that they did not run."""
        cost = 0.0 if seconds is None else seconds + _OVERHEAD_SECONDS
        if cost:
            self._estimate += (cost - self._estimate) / 8
        if account := self._accounts.get(share):
            account.clock += cost - charged
            if cost:
                account.estimate += (cost - account.estimate) / 4
