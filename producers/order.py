"""The order of the training prompts.

The row of prompt n depends only on the sources' sizes and shares, the seed and n. So a run's position in its data needs
only prompts' numbers. A resumed run relies on every detail of this order, so no release may change it.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

MAX_CYCLE = 100_000
"""The number of prompts after which the sources' turns repeat, if no shorter cycle has their exact shares."""


class PromptOrder:
    """An endless order of the rows of some sources, in which each source has its share and its own epochs.

    Rows are numbered through all the sources. Here the first source has the rows 0 to 3, and the second has row 4:

        >>> order = PromptOrder([4, 1], [Fraction(2, 3), Fraction(1, 3)], seed=0, shuffle=False)
        >>> [order.row_of(number) for number in range(9)]
        [0, 4, 1, 2, 4, 3, 0, 4, 1]
    """

    def __init__(self, sizes: Sequence[int], shares: Sequence[Fraction], seed: int, *, shuffle: bool) -> None:
        self.sizes = list(sizes)
        self.turns = _turns_in_a_cycle(shares)
        """How many prompts of each cycle each source gives."""
        self._cycle = _interleave(self.turns)
        self._seed, self._shuffle = seed, shuffle
        self._permutation = lru_cache(maxsize=2 * len(sizes))(self._new_permutation)

    def row_of(self, number: int) -> int:
        """Return the index of the row for prompt `number`. Each epoch of a source has each of its rows once."""
        cycles, position = divmod(number, len(self._cycle))
        source, turn = self._cycle[position]
        epoch, offset = divmod(cycles * self.turns[source] + turn, self.sizes[source])
        return sum(self.sizes[:source]) + (int(self._permutation(source, epoch)[offset]) if self._shuffle else offset)

    def _new_permutation(self, source: int, epoch: int) -> NDArray[np.int64]:
        # NumPy keeps RandomState's numbers the same across its versions.
        key = [self._seed % 2**32, self._seed >> 32, epoch, *([source] if source else [])]
        return np.random.RandomState(key).permutation(self.sizes[source])


def _turns_in_a_cycle(shares: Sequence[Fraction]) -> list[int]:
    """Return the smallest whole numbers in the ratio of the shares, rounded if they add up to more than MAX_CYCLE."""
    length = min(math.lcm(*(share.denominator for share in shares)), MAX_CYCLE)
    return [max(1, round(share * length)) for share in shares]


def _interleave(turns: Sequence[int]) -> list[tuple[int, int]]:
    """Return, for each prompt of a cycle, its source and how many turns that source has had before in the cycle.

    This is Tijdeman's rule for the chairman assignment problem. With k sources, it keeps every source within
    1 - 1/(2k - 2) prompts of its share at all times. Among the sources that are at least 1/(2k - 2) prompts behind,
    the turn goes to the source that would first exceed the bound.
    """
    length, scale = sum(turns), max(2, 2 * len(turns) - 2)
    taken = [0] * len(turns)
    cycle = []
    for prompts in range(1, length + 1):
        behind = (s for s, count in enumerate(turns) if scale * (count * prompts - taken[s] * length) >= length)
        source = min(behind, key=lambda s: (scale * (taken[s] + 1) - 1) / turns[s])
        cycle.append((source, taken[source]))
        taken[source] += 1
    return cycle
