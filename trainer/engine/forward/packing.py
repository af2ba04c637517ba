"""Deciding which paths share a forward pass, so that common prefixes are computed once and memory stays bounded.

A group stays in one pack if it fits. Otherwise it is split between its samples, and a sample that does not fit is split
between its paths. A path is never split. Each pack repeats the prefixes that its paths need.
"""

from collections.abc import Iterable, Iterator, Sequence

from trainer.batches.samples import TrainingGroup, TrainingSample
from trainer.engine.forward.pack import Pack
from trainer.engine.forward.paths import PrefixTree, TokenPath, depth_first, paths_of


def plain_packs(sample: TrainingSample) -> list[Pack]:
    """Returns a pack for each path of the sample. Any architecture can compute those."""
    return [Pack.of([path], is_plain=True) for path in paths_of(sample)]


def shared_packs(groups: Iterable[TrainingGroup], budget: int) -> Iterator[Pack]:
    """Yields packs of at most `budget` tokens, unless a single path is longer."""
    for paths, _ in _fill((unit for group in groups for unit in _units_of(group, budget)), budget):
        yield Pack.of(paths)


def split_group(group: TrainingGroup, budget: int) -> Iterator[tuple[TrainingGroup, int]]:
    """Yields parts of the group, each with the size of its prefix tree. A part fits one pack, or cannot be split."""
    for paths, tree in _fill(map(paths_of, group), budget):
        yield list(dict.fromkeys(path.sample for path in paths)), tree.size


def _units_of(group: TrainingGroup, budget: int) -> Iterator[list[TokenPath]]:
    """Yields the sets of the group's paths that are to stay in one pack."""
    for paths, tree in _fill(map(paths_of, group), budget):
        if tree.size <= _capacity(tree, budget):
            yield paths
        else:
            yield from (equal for equal, _ in depth_first(paths))


def _fill(units: Iterable[Sequence[TokenPath]], budget: int) -> Iterator[tuple[list[TokenPath], PrefixTree]]:
    """Joins consecutive units for as long as they fit one pack. Yields the paths of each such set, and their tree."""
    paths: list[TokenPath] = []
    tree = PrefixTree()
    for unit in units:
        grown = tree.plus(unit)
        added = grown.size - tree.size
        is_mostly_shared = 2 * added <= max(len(path.ids) for path in unit)
        if paths and added and grown.size > (_capacity(grown, budget) if is_mostly_shared else budget):
            yield paths, tree
            paths, grown = [], PrefixTree().plus(unit)
        paths += unit
        tree = grown
    if paths:
        yield paths, tree


def _capacity(tree: PrefixTree, budget: int) -> int:
    """Returns the number of tokens that a pack with this tree may have.

    A path that is longer than the budget gets a third more room for its branches, since each further pack would have
    to repeat the path. The path alone needs three quarters of that memory in any case.
    """
    return budget if tree.depth <= budget else tree.depth + tree.depth // 3
