"""Has a client's finished samples scored by a run's reward workers. Every way of scoring outside a run uses this."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from infra.messages.codec import encode_submission
from infra.messages.sample import Sample
from infra.messages.totals import add_pools
from infra.messages.types import SampleMeta, ScoreMessage
from infra.streams.broker import Broker
from infra.tasks import race
from producers.clients.connection import ClientConnection, SubmittedGroup
from producers.clients.groups import EncodedGroup, encode_group, split_into_groups
from producers.clients.pool_monitor import PoolMonitor

T = TypeVar("T")

_MAX_IN_FLIGHT = 2048
_MAX_BYTES_IN_FLIGHT = 64 * 2**20
_LONGEST_WAIT_SECONDS = 24 * 3600  # How long a sample may wait in a queue that moves.
_MAX_AHEAD = 50_000  # How many scores may wait in memory behind a slow sample, so that they come out in order.


@dataclass(slots=True)
class _ScoringCall:
    """The state of one call of `Submitter.score`."""

    chosen: tuple[str, ...]
    wake_up: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when one of the call's scores arrives, or when there is room to submit more."""
    last_answer: float = field(default_factory=time.monotonic)


@dataclass(slots=True)
class _SubmittedSample:
    """A sample that has been submitted, with the scores that its pools have sent so far."""

    meta: SampleMeta
    call: _ScoringCall
    size: int
    group: SubmittedGroup
    by_pool: dict[str, ScoreMessage] = field(default_factory=dict)
    score: ScoreMessage | None = None
    """The sum of the pools' scores, once all have arrived."""


class Submitter:
    """A client of a run's reward workers: it submits samples, and yields their scores.

    Any number of calls on one event loop share one reply stream, and one bound on the samples in flight. The
    workers divide their time evenly between teams, and a submitter without a `team` counts as a team by itself.
    """

    def __init__(self, broker: Broker, patience: float, team: str = "") -> None:
        self.tokens_of: Callable[[Sample], bytes] | None = None
        """A function that gives a sample's packed tokens. Without one, samples are sent without tokens."""
        self._broker, self._patience = broker, patience
        self._monitor = PoolMonitor(broker)
        self._connection = ClientConnection(broker, team)
        self._numbers = itertools.count()
        self._in_flight: dict[str, _SubmittedSample] = {}
        self._bytes = 0
        self._waiting_for_room: deque[_ScoringCall] = deque()

    async def serve(self) -> None:
        """Send samples and receive scores until cancelled. This must be running while anyone calls `score`."""
        watching = self._monitor.watch(min(self._patience / 4, 10), lambda: bool(self._in_flight))
        await race(self._connection.serve(self._receive), watching)

    async def close(self) -> None:
        """Cancel all samples that still wait for a score."""
        await self._connection.close()

    def score(
        self,
        samples: Iterable[tuple[T, Sample]],
        group_of: Callable[[T], object] = lambda label: None,
        chosen: tuple[str, ...] = (),
    ) -> AsyncIterator[tuple[T, ScoreMessage]]:
        """Given (label, sample) pairs, yield (label, score) pairs in the same order.

        Neighbouring samples form a group if they have the same prompt and the same `group_of(label)`. If for `patience`
        seconds this call gets no score and the pools do not advance, all its remaining samples are `failed`.
        Cancelling the call, or closing the iterator, cancels its samples in the workers too. `chosen` names the
        rewards to run, if not all of them should.
        """
        groups = (encode_group(group, self.tokens_of) for group in split_into_groups(samples, group_of))
        return self.score_encoded(groups, chosen)

    async def score_encoded(
        self, groups: Iterator[EncodedGroup[T]], chosen: tuple[str, ...] = ()
    ) -> AsyncIterator[tuple[T, ScoreMessage]]:
        """Score as `score` does, for a caller that has already grouped and encoded its samples."""
        call = _ScoringCall(chosen)
        sent: deque[tuple[T, _SubmittedSample]] = deque()
        group = next(groups, None)
        try:
            while group or sent:
                while group and self._has_room() and len(sent) < _MAX_AHEAD:
                    sent.extend(self._submit(group, call))
                    group = next(groups, None)
                if sent and sent[0][1].score:
                    while sent and (score := sent[0][1].score):
                        yield sent.popleft()[0], score
                    call.last_answer = time.monotonic()  # The caller's own time does not use up patience.
                elif not await self._wait_for_change(call, wants_room=bool(group) and not self._has_room()):
                    break
            if group or sent:
                failure = await self._timeout_failure()
                for label, submitted in sent:
                    yield label, submitted.score or failure
                for label, *_ in itertools.chain(group or (), itertools.chain.from_iterable(groups)):
                    yield label, failure
        finally:
            for _, submitted in sent:
                self._forget(submitted)
            self._offer_room()

    def _submit(self, group: EncodedGroup[T], call: _ScoringCall) -> Iterator[tuple[T, _SubmittedSample]]:
        client = self._connection.client
        submitted_group = SubmittedGroup(next(self._numbers))
        name = f"{client}-{submitted_group.number}"
        deadline = round(time.time() + self._patience + _LONGEST_WAIT_SECONDS)
        for index, (label, sample, tokens) in enumerate(group):
            meta = SampleMeta(
                id=f"{name}.{index}",
                kind="client",
                group=name,
                index=index,
                size=len(group),
                reply=client,
                deadline=deadline,
                chosen=call.chosen,
            )
            size = submitted_group.add(encode_submission(meta, sample, tokens))
            submitted = self._in_flight[meta.id] = _SubmittedSample(meta, call, size, submitted_group)
            self._bytes += size
            yield label, submitted
        self._connection.send(submitted_group)

    async def _wait_for_change(self, call: _ScoringCall, wants_room: bool) -> bool:
        """Wait for one of the call's scores, or for room. Returns False if the call's patience has run out."""
        call.wake_up.clear()
        if wants_room:
            self._waiting_for_room.append(call)
        else:
            self._offer_room()
        try:
            async with asyncio.timeout(self._patience_left(call)):
                await call.wake_up.wait()
        except TimeoutError:
            return self._patience_left(call) > 0
        finally:
            if call in self._waiting_for_room:
                self._waiting_for_room.remove(call)
        return True

    def _patience_left(self, call: _ScoringCall) -> float:
        return max(call.last_answer, self._monitor.last_advance) + self._patience - time.monotonic()

    async def _timeout_failure(self) -> ScoreMessage:
        """Return the failed score for the samples that a call gives up on, with the most likely cause."""
        notice = asyncio.ensure_future(self._broker.call("GET", self._broker.keys.waiting))
        await race(notice, asyncio.sleep(1))
        if notice.cancelled():
            cause = f"Redis does not answer: {self._broker.outage}"
        elif self._connection.is_held_back and not notice.result():
            slowest = await self._monitor.slowest_group()
            cause = f"Redis is full of samples that the consumer group {slowest} has not finished"
        else:
            cause = (notice.result() or b"is a reward worker running for each pool of this run?").decode()
        error = f"gave up after {self._patience:g} s without a score ({cause})"
        return ScoreMessage(meta=SampleMeta(id="", kind="client"), pool="", status="failed", error=error)

    def _receive(self, scores: list[ScoreMessage]) -> None:
        for score in scores:
            if submitted := self._in_flight.get(score.meta.id):
                submitted.by_pool.setdefault(score.pool, score)
                if len(submitted.by_pool) >= score.pools:
                    submitted.score = add_pools(submitted.by_pool.values())
                    submitted.call.last_answer = time.monotonic()
                    submitted.call.wake_up.set()
                    self._forget(submitted)
        self._offer_room()

    def _forget(self, submitted: _SubmittedSample) -> None:
        if self._in_flight.pop(submitted.meta.id, None):
            self._bytes -= submitted.size
            self._connection.finish_one(submitted.group, has_score=submitted.score is not None)

    def _has_room(self) -> bool:
        return len(self._in_flight) < _MAX_IN_FLIGHT and self._bytes < _MAX_BYTES_IN_FLIGHT

    def _offer_room(self) -> None:
        """If there is room, wake the call that has waited longest. That call passes on any room that it leaves."""
        if self._waiting_for_room and self._has_room():
            self._waiting_for_room.popleft().wake_up.set()
