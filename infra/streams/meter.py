"""Measures how busy a worker is, for its heartbeats."""

import time
from collections.abc import Iterable
from typing import NamedTuple


class WorkTotals(NamedTuple):
    """The counters of a worker's work since it started."""

    samples: int = 0
    failed: int = 0
    busy: float = 0.0
    """The seconds in which the worker had any work."""
    full: float = 0.0
    """The seconds in which the worker could take no more work."""
    entries: int = 0
    """The number of entries that the worker has finished."""
    held: float = 0.0
    """The seconds from taking to finishing, summed over the finished entries."""
    rollouts: float = 0.0
    """For an agent worker, the seconds that its finished rollouts have taken, summed."""
    sampling: float = 0.0
    """The seconds of `rollouts` that were spent waiting for the sampler."""
    waiting: float = 0.0
    """For the trainer, the seconds in which it has waited for a step's groups."""
    for_stragglers: float = 0.0
    """The seconds of `waiting` in which enough groups, or most of the admitted samples, were already scored."""
    for_overdue: float = 0.0
    """The seconds of `for_stragglers` in which enough groups were scored, but an older group had to go first."""


class WorkMeter:
    """A record of the entries that a consumer holds, from which it computes the consumer's `WorkTotals`."""

    def __init__(self) -> None:
        self.held: dict[bytes, float] = {}
        """The ids of the unfinished entries, each with the time at which it was taken."""
        self._totals = WorkTotals()
        self._last_change = time.monotonic()
        self._is_full = False

    def take(self, ids: Iterable[bytes]) -> None:
        self._catch_up()
        self.held.update(dict.fromkeys(ids, self._last_change))

    def let_go(self, ids: Iterable[bytes]) -> None:
        totals = self._catch_up()
        seconds = [self._last_change - self.held.pop(entry_id) for entry_id in ids if entry_id in self.held]
        self._totals = totals._replace(entries=totals.entries + len(seconds), held=totals.held + sum(seconds))

    def set_full(self, is_full: bool) -> None:
        self._catch_up()
        self._is_full = is_full

    def totals(self, samples: int, failed: int) -> WorkTotals:
        """Return the totals so far, with the counts of samples, which only the worker knows."""
        return self._catch_up()._replace(samples=samples, failed=failed)

    def _catch_up(self) -> WorkTotals:
        """Add the time since the last change to the totals, and return them."""
        now, totals = time.monotonic(), self._totals
        busy = now - self._last_change if self.held else 0.0
        self._last_change = now
        self._totals = totals._replace(busy=totals.busy + busy, full=totals.full + busy * self._is_full)
        return self._totals
