"""The rows of each source, and what follows from all the sources together: the order, a digest and their names."""

import hashlib
import logging
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate, chain
from typing import Any

import numpy as np

from infra.errors import InputError
from infra.messages.types import Row
from infra.messages.values import pack
from infra.settings.agents import agent_of
from infra.settings.builtin_rewards import reward_traits
from infra.settings.config import Config
from infra.settings.fixed import source_columns
from infra.settings.schema import Source
from producers.index import cache
from producers.index.building import OnProgress, index_of
from producers.index.row_index import RowIndex, RowKind
from producers.order import PromptOrder

log = logging.getLogger(__name__)


class SourceRows(Sequence[Row]):
    """The rows that a run uses of one source. A row is read from the source's index when it is asked for."""

    def __init__(self, source: Source, index: RowIndex, left_out: Sequence[int] = ()) -> None:
        """`left_out` has the numbers in the index of the rows that are not used."""
        self.source, self.row_index, self.left_out = source, index, left_out
        self._numbers = np.delete(np.arange(len(index), dtype=np.uint32), np.asarray(left_out, np.int64))

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, position: Any) -> Any:
        return self.row_index.row(int(self._numbers[position]))

    def first_of_each_kind(self) -> dict[RowKind, int]:
        """Return the kinds of rows in the order in which they appear, each with the position of its first row."""
        kinds, firsts = np.unique(self.row_index.kind_numbers[self._numbers], return_index=True)
        pairs = sorted(zip(firsts.tolist(), kinds.tolist(), strict=True))
        return {self.row_index.kinds[kind]: first for first, kind in pairs}

    @property
    def data_sources(self) -> list[str | None]:
        """The different values of the rows' `data_source`, in order."""
        kinds = self.first_of_each_kind() if self.left_out else self.row_index.kinds
        return list(dict.fromkeys(kind.data_source for kind in kinds))

    def packed_prompts(self) -> Iterator[bytes]:
        left_out, index = set(self.left_out), self.row_index
        return (prompt for number, prompt in index.packed_prompts(range(len(index))) if number not in left_out)


class JoinedRows(Sequence[Row]):
    """The rows of several sources, one source after another."""

    def __init__(self, sources: Sequence[SourceRows]) -> None:
        self.sources = sources
        self._starts = list(accumulate(map(len, sources), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, position: Any) -> Any:
        position = range(len(self))[position]
        if isinstance(position, range):
            return [self[each] for each in position]
        source = bisect_right(self._starts, position) - 1
        return self.sources[source][position - self._starts[source]]


def read_sources(
    sources: Sequence[Source], config: Config, on_progress: OnProgress, *, needs_ground_truth: bool
) -> list[SourceRows]:
    """Check each source. A source with a `data_source` also needs a ground truth if one of its own rewards does."""
    comparing = [reward for reward in config.settings.rewards.values() if reward_traits(reward.use).needs_ground_truth]
    found = []
    for source in sources:
        is_compared = bool(source.data_source) and any(reward.applies_to(source.data_source) for reward in comparing)
        index = index_of(source, config.data.columns, on_progress, needs_ground_truth=needs_ground_truth or is_compared)
        found.append(SourceRows(source, index))
    return found


def order_of(train: Sequence[SourceRows], config: Config) -> PromptOrder:
    """Return the order of the training rows. Sources without weights are shuffled together, as if they were one."""
    sizes = [len(each) for each in train]
    if shares := config.data.shares:
        return PromptOrder(sizes, shares, config.seed, shuffle=config.data.shuffle)
    return PromptOrder([sum(sizes)], [Fraction(1)], config.seed, shuffle=config.data.shuffle)


def digest_of(train: Sequence[SourceRows], order: PromptOrder, config: Config) -> str:
    """Return a digest of the training prompts, and of the weights and columns of their sources.

    Weights and columns count only if the config has them, so the digests that earlier releases have stored still hold.
    """
    ending = pack([order.sizes, order.turns]) if len(order.sizes) > 1 else b""
    if columns := source_columns(config.data):
        ending += pack(columns)

    def compute() -> str:
        digest = hashlib.sha256()
        for prompt in chain.from_iterable(each.packed_prompts() for each in train):
            digest.update(prompt)
        digest.update(ending)
        return digest.hexdigest()[:16]

    if not any(each.row_index.path for each in train):
        return compute()
    key = cache.digest("prompts", [(each.row_index.version, each.left_out) for each in train], ending)
    return cache.remembered(key, compute)


def check_agents(sources: Sequence[SourceRows], config: Config) -> None:
    """Raise InputError for the first row that has no agent, or names one that does not exist."""
    for index in (each.row_index for each in sources):
        for number in sorted({kind.agent: kind.first for kind in reversed(index.kinds)}.values()):
            try:
                agent_of(index.row(number), config.settings)
            except InputError as error:
                raise InputError(f"{index.place(number)}: {error}") from None


def check_names(sources: Sequence[SourceRows], config: Config) -> None:
    """Refuse a source's name that would give two metrics one key. If both names come from rows, only warn.

    For example, `eval/source/a/math/pass@2` could belong to the source `a/math`, or to the reward `math` on `a`.
    """
    names = {name: each.source for each in sources for name in each.data_sources if name}
    given = {each.source.data_source for each in sources}
    for name in names:
        for suffix in ("reward", *config.settings.rewards):
            if (longer := f"{name}/{suffix}") not in names:
                continue
            problem = (
                f"the metrics of the data_source {longer!r} ({names[longer].location}) would have the same keys as "
                f"some of {name!r} ({names[name].location}). Give one of the sources another `data_source`"
            )
            if given & {name, longer}:
                raise InputError(problem)
            log.warning("%s", problem)
