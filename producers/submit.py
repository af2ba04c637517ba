"""Having finished samples scored by a run's reward workers, as a client."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from typing import Any, Generic, TypeVar

from infra.errors import RunError
from infra.messages.codec import decode, encode
from infra.messages.sample import Sample
from infra.messages.types import Score, Ticket, Trajectory
from infra.streams.broker import Broker, counted

T = TypeVar("T")

_MAX_UNANSWERED = 1024
_MAX_UNANSWERED_BYTES = 64 * 2**20
_MAX_AHEAD = 50_000  # scores that wait in memory behind a slow one, to come out in order


async def score_samples(
    broker: Broker, samples: Iterable[tuple[T, Sample]], patience: float
) -> AsyncIterator[tuple[T, Score]]:
    """Yield each sample's score with the caller's label for it, in order, with a bounded number in flight.

    Raises RunError when no score has come for `patience` seconds.
    """
    window = _Window(samples, patience)
    keys, last_id = broker.keys, b"0"
    replies = keys.reply(window.client)
    while (requests := window.next_requests()) or window.unanswered:
        try:
            async with asyncio.timeout(patience):
                await broker.script("submit", [keys.trajectories, replies], [last_id, *requests])
                while not (entries := await broker.read_after(replies, last_id)):
                    pass
        except TimeoutError:
            cause = f"Redis: {broker.outage}" if broker.outage else "is a reward worker running for this run?"
            raise RunError(f"gave up after {patience:g} s without a score ({cause})") from None
        last_id = entries[-1][0]
        for _, fields in entries:
            window.answer(decode(Score, fields))
        for ready in window.take_ready():
            yield ready
    await broker.call("DEL", replies)


class _Window(Generic[T]):
    def __init__(self, samples: Iterable[tuple[T, Sample]], patience: float) -> None:
        self.client = secrets.token_hex(8)
        self.unanswered: dict[int, int] = {}
        """The size in bytes of each request, by its number."""
        self._samples, self._patience = enumerate(samples), patience
        self._labels: dict[int, T] = {}
        self._scores: dict[int, Score] = {}
        self._bytes = self._next_out = 0

    def next_requests(self) -> list[Any]:
        requests: list[Any] = []
        while self._has_room() and (item := next(self._samples, None)):
            number, (self._labels[number], sample) = item
            # Each answer renews our patience, so this is the last moment at which we could still be waiting.
            deadline = round(time.time() + self._patience * (len(self.unanswered) + 1) + 1)
            ticket = Ticket(
                id=f"{self.client}-{number}", kind="client", number=number, reply=self.client, deadline=deadline
            )
            fields = encode(Trajectory(ticket=ticket, sample=sample))
            self.unanswered[number] = len(fields[b"body"])
            self._bytes += self.unanswered[number]
            requests += counted(fields)
        return requests

    def answer(self, score: Score) -> None:
        if score.ticket.number in self.unanswered:
            self._bytes -= self.unanswered.pop(score.ticket.number)
            self._scores[score.ticket.number] = score

    def take_ready(self) -> Iterable[tuple[T, Score]]:
        while self._next_out in self._scores:
            yield self._labels.pop(self._next_out), self._scores.pop(self._next_out)
            self._next_out += 1

    def _has_room(self) -> bool:
        few = len(self.unanswered) < _MAX_UNANSWERED and len(self._labels) < _MAX_AHEAD
        return few and self._bytes < _MAX_UNANSWERED_BYTES
