"""The trainer's reading of `trajectories` and `scores`. It goes on while a step is computed."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from infra.messages.codec import BadEntry, Fields, decode, encode
from infra.messages.tokens import Tokens
from infra.messages.types import Score, Ticket, Trajectory
from infra.streams.broker import Broker
from infra.streams.consume import consume
from infra.streams.consumer import Consumer, Entry, Output
from infra.streams.keys import DEFAULT_POOL, TRAINER
from trainer.batch import Group
from trainer.join import GroupKey, OpenGroup, key_of

_ENTRIES_PER_READ = 512  # admission bounds how many there are in all


class Intake:
    def __init__(self, broker: Broker, is_wanted: Callable[[Ticket], bool], rescore_through: bytes = b"0-0") -> None:
        """A sample whose score has an entry id up to `rescore_through` is sent to be scored again."""
        self._keys, self._is_wanted, self._rescore_through = broker.keys, is_wanted, _order(rescore_through)
        self._trajectories = Consumer(broker, broker.keys.trajectories, TRAINER, sole=True)
        self._scores = Consumer(broker, broker.keys.scores, TRAINER, sole=True)
        self._open: dict[GroupKey, OpenGroup] = {}
        self._arrival = asyncio.Event()

    async def serve(self, stop: asyncio.Event) -> None:
        def failed_score(ticket: Ticket, reason: str) -> Score:
            return Score(ticket=ticket, pool=DEFAULT_POOL, status="failed", error=reason)

        await asyncio.gather(
            consume(self._trajectories, _Reader(_decode_trajectory, Trajectory.failed, self._add), stop),
            consume(self._scores, _Reader(lambda fields: decode(Score, fields), failed_score, self._add), stop),
        )

    async def group(self, key: GroupKey) -> Group:
        """Wait until each sample of the group has its outcome."""
        while key not in self._open or (group := self._open[key].joined()) is None:
            self._arrival.clear()
            await self._arrival.wait()
        return group

    def acknowledge(self, groups: Iterable[Group]) -> None:
        """Let Redis forget these groups. `is_wanted` must already be false for them."""
        for group in groups:
            done = self._open.pop(key_of(group[0].trajectory.ticket))
            for entry_id in done.trajectory_entries:
                self._trajectories.finish(entry_id)
            for entry_id in done.score_entries:
                self._scores.finish(entry_id)

    def _add(self, entry_id: bytes | None, message: Trajectory | Score) -> None:
        ticket = message.ticket
        if self._is_wanted(ticket):
            group = self._open.setdefault(key_of(ticket), OpenGroup(ticket.size))
            group.add(entry_id, message)
            self._rescore_if_due(group, ticket.index)
            self._arrival.set()
        elif entry_id:
            (self._scores if isinstance(message, Score) else self._trajectories).finish(entry_id)

    def _rescore_if_due(self, group: OpenGroup, index: int) -> None:
        score_id, _ = group.score_of(index) or (None, None)
        if score_id and _order(score_id) <= self._rescore_through and (entry_id := group.trajectories[index][0]):
            _, trajectory = group.trajectories.pop(index)
            again = replace(trajectory, ticket=replace(trajectory.ticket, round=trajectory.ticket.round + 1))
            self._trajectories.finish(entry_id, [Output(self._keys.trajectories, encode(again))])


@dataclass(frozen=True)
class _Reader:
    decode: Callable[[Fields], Trajectory | Score]
    stand_in: Callable[[Ticket, str], Trajectory | Score]
    add: Callable[[bytes | None, Trajectory | Score], None]

    def room(self, held: int) -> int:
        return _ENTRIES_PER_READ

    async def handle(self, batch: list[tuple[Entry, Trajectory | Score]]) -> None:
        for entry, message in batch:
            self.add(entry.id, message)

    def give_up(self, ticket: Ticket, reason: str) -> list[Output]:
        self.add(None, self.stand_in(ticket, reason))
        return []


def _decode_trajectory(fields: Fields) -> Trajectory:
    trajectory = decode(Trajectory, fields)
    if trajectory.ticket.kind == "train" and trajectory.status == "generated":
        try:
            Tokens.unpack(trajectory.tokens)
        except ValueError as error:
            raise BadEntry(str(error)) from error
    return trajectory


def _order(entry_id: bytes) -> tuple[int, ...]:
    return tuple(map(int, entry_id.split(b"-")))
