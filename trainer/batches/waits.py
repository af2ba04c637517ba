"""Telling a wait for stragglers from a wait for busy workers."""

from infra.streams.meter import WorkTotals

_MOSTLY_SCORED = 2 / 3


class WaitMeter:
    """A record of what the trainer's steps have waited for. `status` gives its advice from it."""

    def __init__(self) -> None:
        self._waiting = self._for_stragglers = self._for_overdue = 0.0

    def add(self, seconds: float, scored_share: float, has_enough_groups: bool) -> None:
        """Count a wait, during which `scored_share` of the samples of the admitted prompts were scored."""
        self._waiting += seconds
        self._for_stragglers += seconds * (has_enough_groups or scored_share >= _MOSTLY_SCORED)
        self._for_overdue += seconds * has_enough_groups

    def added_to(self, totals: WorkTotals) -> WorkTotals:
        """Returns the trainer's totals with the waits so far, including a wait that still goes on."""
        return totals._replace(
            waiting=self._waiting, for_stragglers=self._for_stragglers, for_overdue=self._for_overdue
        )
