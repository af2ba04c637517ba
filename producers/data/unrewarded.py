"""Finds the rows whose `data_source` no reward applies to. Their samples would be generated, and then skipped."""

from collections import Counter
from itertools import islice

from infra.settings.config import Config

_MAX_SOURCES_NAMED = 5


class UnrewardedRows:
    """A count of such rows, by source. The rewards of shadow pools do not count, since nothing is trained on them."""

    def __init__(self, config: Config) -> None:
        self._rewards = [reward for pool in config.pools if not pool.shadow for reward in pool.rewards.values()]
        self._counts: Counter[str | None] = Counter()
        self._first_places: dict[str | None, str] = {}

    def add(self, place: str, data_source: str | None, rows: int = 1) -> None:
        """Count rows, from `place` on, if no reward applies to them. A config without rewards counts none."""
        if self._rewards and not any(reward.applies_to(data_source) for reward in self._rewards):
            self._counts[data_source] += rows
            self._first_places.setdefault(data_source, place)

    def describe(self) -> str | None:
        """Return a message that names the rows' sources and the rewards' sources, or None if no row was counted."""
        if not self._counts:
            return None
        found = [self._describe_source(source) for source in islice(self._counts, _MAX_SOURCES_NAMED)]
        if more := len(self._counts) - len(found):
            found.append(f"{more} more sources")
        named = dict.fromkeys(source for reward in self._rewards for source in reward.data_sources)
        return (
            f"no reward applies to {', or to '.join(found)}, so those samples are skipped. The rewards' data_sources "
            f"are {', '.join(map(repr, named))}. Correct the names, or leave those rows out"
        )

    def _describe_source(self, source: str | None) -> str:
        count = self._counts[source]
        what = "rows without a data_source" if source is None else f"the data_source {source!r:.80}"
        return f"{what} ({'1 row:' if count == 1 else f'{count} rows, from'} {self._first_places[source]})"
