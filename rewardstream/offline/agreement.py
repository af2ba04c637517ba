"""How far two rewards agree. Only the order within a group reaches the gradient, so that is what counts most."""

import statistics
from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from typing import Any


class Agreement:
    def __init__(self) -> None:
        self._pairs: list[tuple[float, float]] = []
        self._orders: Counter[str] = Counter()
        self._changed: list[dict[str, Any]] = []
        self._groups = 0

    def add(self, group: str, step: int, rewards: Sequence[tuple[float | None, float | None]]) -> None:
        """Each sample's old and new reward. One that lacks either is left out."""
        both = [(old, new) for old, new in rewards if old is not None and new is not None]
        self._pairs += both
        orders: Counter[str] = Counter()
        for (a, count_a), (b, count_b) in combinations(Counter(both).items(), 2):
            before, after = _sign(a[0] - b[0]), _sign(a[1] - b[1])
            orders["same" if before == after else "reversed" if before == -after else "tie"] += count_a * count_b
        orders["same"] += len(both) * (len(both) - 1) // 2 - orders.total()
        self._orders += orders
        self._groups += len(both) > 1
        if orders["reversed"] or orders["tie"]:
            self._changed.append(
                {"group": group, "step": step, "reversed_pairs": orders["reversed"], "changed_ties": orders["tie"]}
            )

    def report(self) -> dict[str, Any]:
        old, new = ([pair[column] for pair in self._pairs] for column in (0, 1))
        pairs = self._orders.total()
        return {
            "compared": len(old),
            "mean_before": statistics.fmean(old) if old else None,
            "mean_after": statistics.fmean(new) if new else None,
            "correlation": correlation(self._pairs),
            "pairs_in_same_order": self._orders["same"] / pairs if pairs else None,
            "pairs_reversed": self._orders["reversed"] / pairs if pairs else None,
            "groups": self._groups,
            "changed_groups": sorted(self._changed, key=lambda group: -group["reversed_pairs"]),
        }


def correlation(pairs: Sequence[tuple[float, float]]) -> float | None:
    """Pearson's, or None if a side is constant. Rounding can hide that from `statistics`, or make it seem so."""
    left, right = ([pair[side] for pair in pairs] for side in (0, 1))
    try:
        return statistics.correlation(left, right) if len(set(left)) > 1 and len(set(right)) > 1 else None
    except statistics.StatisticsError:
        return None


def _sign(difference: float) -> int:
    return (difference > 0) - (difference < 0)
