"""Dividing work evenly among the ranks, such as a minibatch by its tokens. All ranks get the same result."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from trainer.batches.samples import TrainingGroup
from trainer.engine.forward.packing import split_group


class RankAssignment(NamedTuple):
    """The division of one minibatch. Each list has an item for each rank."""

    groups: list[list[TrainingGroup]]
    """The groups, or parts of groups, that the rank trains on."""
    tokens: list[int]
    """The number of tokens that the rank computes. A prefix that is shared within a part counts once."""
    unbalanced_tokens: list[int]
    """The number that the rank would compute if every rank took equally many parts, in order."""


def ranks_by_size(sizes: Sequence[int], ranks: int) -> list[int]:
    """Returns a rank for each item. The largest remaining item goes to the rank that has the least so far."""
    chosen, totals = [0] * len(sizes), [0] * ranks
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        chosen[index] = totals.index(min(totals))
        totals[chosen[index]] += sizes[index]
    return chosen


def assign_to_ranks(groups: Sequence[TrainingGroup], ranks: int, budget: int) -> RankAssignment:
    """Divides a minibatch's groups, so that each rank computes about as many tokens.

    A group is split into parts if it has more than `budget` tokens, or more than half of a rank's share. A sample is
    never split between ranks, because the loss needs all its tokens.
    """
    parts = [part for group in groups for part in split_group(group, budget)]
    if ranks > 1 and (largest := math.ceil(sum(size for _, size in parts) / (2 * ranks))) < budget:
        parts = [part for group in groups for part in split_group(group, largest)]
    assignment = RankAssignment([[] for _ in range(ranks)], [0] * ranks, [0] * ranks)
    for index, rank in enumerate(ranks_by_size([size for _, size in parts], ranks)):
        part, size = parts[index]
        assignment.groups[rank].append(part)
        assignment.tokens[rank] += size
        assignment.unbalanced_tokens[index * ranks // len(parts)] += size
    return assignment


def balance_metrics(minibatches: Sequence[RankAssignment]) -> dict[str, int]:
    """Returns the metrics `global_seqlen/…`, which compare the ranks' tokens over all minibatches of a step."""
    before = [sum(column) for column in zip(*(each.unbalanced_tokens for each in minibatches), strict=True)] or [0]
    after = [sum(column) for column in zip(*(each.tokens for each in minibatches), strict=True)] or [0]
    values = {"min": min(before), "max": max(before), "minmax_diff": max(before) - min(before)}
    values |= {"balanced_min": min(after), "balanced_max": max(after)}
    return {f"global_seqlen/{name}": value for name, value in values.items()}
