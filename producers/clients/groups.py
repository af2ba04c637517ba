"""Splits a client's samples into groups, and encodes them for sending."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from infra.messages.codec import EncodedSample
from infra.messages.sample import Sample
from infra.messages.types import MAX_GROUP_SIZE

T = TypeVar("T")

EncodedGroup = list[tuple[T, EncodedSample, bytes]]
"""The caller's label, the encoded sample and the packed tokens, for each sample of a group."""


def split_into_groups(
    samples: Iterable[tuple[T, Sample]], group_of: Callable[[T], object]
) -> Iterator[list[tuple[T, Sample]]]:
    """Split labelled samples into groups of neighbours. A sample without a prompt is a group by itself."""
    group: list[tuple[T, Sample]] = []
    for labelled in samples:
        prompt = labelled[1].prompt
        belongs = group and prompt and (prompt, group_of(labelled[0])) == (group[0][1].prompt, group_of(group[0][0]))
        if group and (not belongs or len(group) == MAX_GROUP_SIZE):
            yield group
            group = []
        group.append(labelled)
    if group:
        yield group


def encode_group(group: list[tuple[T, Sample]], tokens_of: Callable[[Sample], bytes] | None = None) -> EncodedGroup[T]:
    """Encode the samples of a group. Without `tokens_of`, they have no tokens."""
    return [(label, EncodedSample.of(sample), tokens_of(sample) if tokens_of else b"") for label, sample in group]
