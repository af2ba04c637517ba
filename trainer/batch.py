"""From scored groups to what a step trains on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from infra.messages.tokens import Tokens
from infra.messages.types import Score, Trajectory
from trainer.advantages import grpo


class Scored(NamedTuple):
    trajectory: Trajectory
    score: Score


Group = list[Scored]


@dataclass(frozen=True, slots=True)
class Batch:
    groups: list[list[tuple[Tokens, float]]]
    """The samples that have a gradient, with their advantages."""
    samples: int
    """How many samples are in the loss, with those whose advantage is zero."""
    tokens: int
    """How many tokens those samples drew. The loss is a mean over them."""


def make_batch(groups: Sequence[Group]) -> Batch:
    """A sample without a reward is left out of its group's baseline and out of the loss. A group needs two."""
    with_signal, samples, tokens = [], 0, 0
    for group in groups:
        scored = [(Tokens.unpack(t.tokens), score.reward) for t, score in group if score.reward is not None]
        if len(scored) < 2:
            continue
        samples += len(scored)
        tokens += sum(len(sequence.log_probs) for sequence, _ in scored)
        advantages = grpo([reward for _, reward in scored])
        if weighted := [(sequence, a) for (sequence, _), a in zip(scored, advantages, strict=True) if a != 0]:
            with_signal.append(weighted)
    return Batch(with_signal, samples, tokens)
