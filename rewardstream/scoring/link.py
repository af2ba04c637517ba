"""What a `Client` needs of the way to its reward workers, which is Redis or HTTP."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, TypeVar

from infra.messages.sample import Sample
from rewardstream.scoring.score import Score

Prepared = TypeVar("Prepared")

ScoreAll = Callable[[Prepared], Awaitable[list[Score]]]
"""A function that returns the scores of one call's samples, in order. Cancelling it cancels the work."""


class ScoringLink(Protocol[Prepared]):
    """A way to the reward workers. `Prepared` is the form in which the link sends the samples of one call."""

    can_reconnect: bool
    """Whether `serve` may be run again after it has failed."""

    def can_send(self, value: Any) -> bool:
        """Return whether a sample may hold this value."""

    def prepare(self, samples: Sequence[Sample]) -> Prepared:
        """Check and convert the samples, on the caller's thread. Raises InputError for one that cannot be sent."""

    async def serve(self, on_ready: Callable[[ScoreAll[Prepared]], None]) -> None:
        """Keep the link open until cancelled. `on_ready` gets the function that scores through it."""
