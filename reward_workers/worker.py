"""The reward worker: it gives each trajectory exactly one score."""

import asyncio
import hashlib
import time
from collections.abc import Mapping, Sequence
from functools import partial

from infra.messages.codec import Fields, decode, encode
from infra.messages.sample import essentials
from infra.messages.types import Score, Ticket, Trajectory
from infra.messages.values import pack
from infra.settings.schema import RewardSettings
from infra.streams.broker import Broker
from infra.streams.consume import consume
from infra.streams.consumer import Consumer, Entry, Output
from infra.streams.keys import pool_group
from infra.tasks import race
from reward_workers.managers import combine
from reward_workers.results import Result
from reward_workers.runner import Call, Runner


class RewardWorker:
    def __init__(self, broker: Broker, pool: str, rewards: Mapping[str, RewardSettings], search: Sequence[str]) -> None:
        """`search` lists the folders in which a reward's module may be, if it is not installed."""
        self._broker, self._pool = broker, pool
        self._consumer = Consumer(broker, broker.keys.trajectories, pool_group(pool))
        self._runners = [Runner(name, settings, search) for name, settings in rewards.items()]
        self.finished = 0
        self._weights = {name: settings.weight for name, settings in rewards.items()}

    async def load(self) -> None:
        """Start a child for each reward. Raises InputError for the first that cannot be loaded."""
        for outcome in await asyncio.gather(*(runner.start() for runner in self._runners), return_exceptions=True):
            if outcome is not None:
                raise outcome

    async def serve(self, stop: asyncio.Event) -> None:
        await race(consume(self._consumer, self, stop), *(runner.serve() for runner in self._runners))

    async def close(self) -> None:
        await asyncio.gather(*(runner.close() for runner in self._runners))

    def room(self, held: int) -> int:
        capacity = min(runner.capacity for runner in self._runners)
        return capacity - held if held <= capacity * 3 // 4 else 0

    def decode(self, fields: Fields) -> Trajectory:
        return decode(Trajectory, fields)

    async def handle(self, batch: list[tuple[Entry, Trajectory]]) -> None:
        fingerprint = self._fingerprint()
        unfinished: dict[bytes, dict[str, Result]] = {}
        all_finished = asyncio.Event()

        def collect(entry: Entry, ticket: Ticket, name: str, result: Result) -> None:
            unfinished[entry.id][name] = result
            if len(unfinished[entry.id]) == len(self._runners):
                score = combine(ticket, unfinished.pop(entry.id), self._weights, self._pool, fingerprint)
                self._consumer.finish(entry.id, [self._output(score)])
                self.finished += 1
                if not unfinished:
                    all_finished.set()

        work = []
        for entry, trajectory in batch:
            if reason := _reason_not_to_score(trajectory):
                self._consumer.finish(entry.id, self.give_up(trajectory.ticket, reason))
            else:
                unfinished[entry.id] = {}
                work.append((entry, trajectory.ticket, pack(essentials(trajectory.sample))))
        if work:
            for runner in self._runners:
                runner.submit([Call(sample, partial(collect, e, ticket, runner.name)) for e, ticket, sample in work])
            await all_finished.wait()

    def give_up(self, ticket: Ticket, reason: str) -> list[Output]:
        return [self._output(Score(ticket=ticket, pool=self._pool, status="failed", error=reason))]

    def _output(self, score: Score) -> Output:
        keys, ticket = self._broker.keys, score.ticket
        return Output(keys.reply(ticket.reply) if ticket.kind == "client" else keys.scores, encode(score))

    def _fingerprint(self) -> str:
        parts = [(r.name, r.digest, r.settings.use.rpartition(":")[2], r.settings.kwargs) for r in self._runners]
        return hashlib.sha256(pack([parts, self._weights])).hexdigest()[:12]


def _reason_not_to_score(trajectory: Trajectory) -> str | None:
    if trajectory.status == "failed":
        return f"not generated: {trajectory.error}"
    if 0 < trajectory.ticket.deadline < time.time():
        return "its client's deadline had passed"
    return None
