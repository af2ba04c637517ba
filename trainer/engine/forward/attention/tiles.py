"""Covering a pack's attention matrix with *tiles*: rectangles of consecutive queries and consecutive keys.

In a pack, the tokens that see a prompt are the ones right after it. So all replies attend to their prompt in one tile,
without a mask and without a copy of the prompt's keys. Each pair of a query and a key that it sees is in exactly one
tile, and the tiles hold few other pairs.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer.engine.forward.pack import Pack

SIDE = 1024
"""The most queries and keys in a tile that is causal or masked, or whose scores a kernel holds in memory."""
_MASKED_KEYS = 512
"""The most keys in a tile at the edge of a window."""
_SHORT, _SHORT_TOGETHER = 64, 256
"""Runs of up to `_SHORT` tokens share a masked tile of up to `_SHORT_TOGETHER` keys, to save calls."""

Kind = Literal["full", "causal", "masked"]


class Tile(NamedTuple):
    """A part of the attention matrix that a kernel computes in one call."""

    queries: slice
    keys: slice
    kind: Kind
    """In a full tile, each query sees each key. A causal tile lies on the diagonal. Any other tile needs a mask."""

    def pieces(self) -> list["Tile"]:
        """Returns tiles of at most `SIDE` queries and keys that cover this one."""
        return [Tile(q, k, self.kind) for q in _cut(self.queries, SIDE) for k in _cut(self.keys, SIDE)]


def tiles_of(pack: Pack, horizons: NDArray[np.intp]) -> list[Tile]:
    """Returns the pack's tiles. Token i sees those of its ancestors whose position is at least `horizons[i]`."""
    tiles: list[Tile] = []
    for keys in _key_blocks(pack):
        ends = pack.subtree_ends[keys]
        if ends.min() < ends.max():
            tiles += _masked_tiles(pack, horizons, keys)
        elif horizons[keys.start : ends[0]].max() > pack.positions[keys.start]:
            tiles += (tile for some in _cut(keys, _MASKED_KEYS) for tile in _masked_tiles(pack, horizons, some))
        else:
            tiles += _causal_tiles(keys.start, keys.stop)
            if keys.stop < ends[0]:
                tiles.append(Tile(slice(keys.stop, int(ends[0])), keys, "full"))
    return tiles


def _key_blocks(pack: Pack) -> list[slice]:
    """Returns the runs of tokens between the tree's forks. Short runs that follow each other are joined."""
    cuts = [0, *(np.flatnonzero(np.diff(pack.subtree_ends)) + 1).tolist(), len(pack.ids)]
    blocks: list[slice] = []
    follows_short = False
    for start, stop in pairwise(cuts):
        is_short = stop - start <= _SHORT
        if is_short and follows_short and stop - blocks[-1].start <= _SHORT_TOGETHER:
            blocks[-1] = slice(blocks[-1].start, stop)
        else:
            blocks.append(slice(start, stop))
        follows_short = is_short
    return blocks


def _causal_tiles(start: int, stop: int) -> list[Tile]:
    """Halves a triangle until its parts are small. Not every kernel skips the masked half of a causal tile."""
    if stop - start <= SIDE:
        return [Tile(slice(start, stop), slice(start, stop), "causal")]
    middle = (start + stop) // 2
    corner = Tile(slice(middle, stop), slice(start, middle), "full")
    return [*_causal_tiles(start, middle), corner, *_causal_tiles(middle, stop)]


def _masked_tiles(pack: Pack, horizons: NDArray[np.intp], keys: slice) -> Iterator[Tile]:
    """Yields the tiles of a few keys. Long runs of queries that see all of them, or none, need no mask."""
    ends, positions = pack.subtree_ends[keys], pack.positions[keys]
    queries = np.arange(keys.start, ends.max())
    sees_all = (queries >= keys.stop) & (queries < ends.min()) & (horizons[queries] <= positions.min())
    sees_none = horizons[queries] > positions.max()
    cuts = [0, *(np.flatnonzero(np.diff(sees_all) | np.diff(sees_none)) + 1).tolist(), len(queries)]
    masked_from = keys.start
    for first, last in pairwise(cuts):
        run = slice(keys.start + first, keys.start + last)
        if (sees_all[first] or sees_none[first]) and last - first > _SHORT:
            yield from Tile(slice(masked_from, run.start), keys, "masked").pieces()
            if sees_all[first]:
                yield Tile(run, keys, "full")
            masked_from = run.stop
    yield from Tile(slice(masked_from, keys.start + len(queries)), keys, "masked").pieces()


def _cut(run: slice, size: int) -> list[slice]:
    return [slice(start, min(start + size, run.stop)) for start in range(run.start, run.stop, size)]
