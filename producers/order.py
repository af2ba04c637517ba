"""Which row prompt n is. It depends on the data's size, the seed and n alone, so a position is one integer."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


def row_of(number: int, rows: int, seed: int, *, shuffle: bool) -> int:
    """Epochs follow each other without end, each with every row once, in an order of its own."""
    epoch, offset = divmod(number, rows)
    return int(_permutation(rows, seed, epoch)[offset]) if shuffle else offset


@lru_cache(maxsize=2)
def _permutation(rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    # NumPy keeps RandomState's numbers the same across its versions, which a resumed run relies on.
    return np.random.RandomState([seed % 2**32, seed >> 32, epoch]).permutation(rows)
