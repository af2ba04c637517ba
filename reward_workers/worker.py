"""The reward worker, which gives each trajectory exactly one score from its pool.

Most trajectories are scored as they are read. But a reward that scores groups needs samples that reach different
workers at different times. Such samples are gathered in Redis, in the same atomic step that acknowledges them. A
complete group becomes one entry of the pool's stream of groups, which the workers read too.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from infra.coordination.device_sharing import SharedDevice, scoring_owner
from infra.coordination.heartbeat import SCORING, WorkerReport, send_heartbeats
from infra.coordination.outages import OutageNotices
from infra.messages.codec import Fields, decode, decode_members, encode, encode_member
from infra.messages.types import SampleMeta, ScoreMessage, Trajectory
from infra.settings.config import Config
from infra.settings.pools import Pool
from infra.streams.broker import Broker
from infra.streams.consume import EntryHandler, consume
from infra.streams.consumer import Entry, GroupMember, OutputEntry
from infra.streams.fair_consumer import FairConsumer
from infra.streams.keys import pool_group
from infra.streams.meter import WorkTotals
from infra.tasks import gather_or_cancel, race
from reward_workers.choice import RewardChoice
from reward_workers.scorer import PendingSample, PoolScorer
from reward_workers.split_groups import keep_completing_split_groups
from reward_workers.withdrawal import keep_withdrawing

_MAX_WAITING_GROUPS = 4096
_SHORT_QUEUE = 64
_MAX_EXTRA_ROOM = 256


class RewardWorker:
    """One worker of a pool. It reads trajectories from Redis, has a `PoolScorer` score them, and writes the scores."""

    def __init__(
        self, config: Config, pool: Pool, broker: Broker, search: Sequence[str], *, inline: bool = False
    ) -> None:
        """`search` lists the folders in which a reward's module may be. `inline` runs rewards in this process."""
        self.finished = 0
        """How many scores this worker has given, failures included."""
        self._failed = 0
        self._config = config
        self._pool = pool
        self._broker = broker
        self._outages = OutageNotices(broker, None if pool.shadow else broker.keys.waiting)
        self._scorer = PoolScorer(config, pool, broker, search, self._outages.note, inline)
        self._runners, self._combiner = self._scorer.runners, self._scorer.combiner
        self._shared_device: SharedDevice | None = None
        if pool.name in config.mode.sharing_pools:
            self._shared_device = SharedDevice(broker, scoring_owner(pool.name), self._runners.move)
        self._trajectories = FairConsumer(broker, broker.keys.trajectories, pool_group(pool))
        self._groups = FairConsumer(broker, broker.keys.groups(pool.name), pool_group(pool))
        self._last_group_size = 1
        self._last_passed_over = 0
        """How many trajectories of the last read wanted none of this pool's rewards."""

    async def start(self) -> None:
        """Load the rewards, and announce the pool's fingerprint. Raises InputError if a reward cannot be loaded."""
        await self._runners.move(on_device=self._shared_device is None)
        await self._scorer.start()
        await self._broker.create_groups(self._broker.keys.scoring_groups(self._config.pools))
        await self._broker.call("HSET", self._broker.keys.fingerprints, self._pool.name, self._scorer.fingerprint)

    async def serve(self, stop: asyncio.Event) -> None:
        """Score trajectories until `stop` is set."""
        handler = EntryHandler(
            self._room_for_trajectories, _decode_one, self._handle_trajectories, self._give_up_trajectory
        )
        consumers = [consume(self._trajectories, handler, stop)]
        background = [self._runners.serve(), self._outages.announce()]
        background.append(keep_withdrawing(self._trajectories, handler.room, self._runners))
        if self._scorer.needs_group(SampleMeta(id="", kind="train", size=2)):  # Does any reward score groups?
            await self._broker.create_groups([(self._groups.stream, self._groups.group)])
            handler = EntryHandler(self._room_for_groups, decode_members, self._handle_groups, self._give_up_group)
            consumers.append(consume(self._groups, handler, stop))
            background.append(keep_withdrawing(self._groups, handler.room, self._runners))
            self._trajectories.gathers, self._trajectories.restriction = True, self._limit_gathering
            if self._scorer.has_only_optional_groups:
                background.append(keep_completing_split_groups(self._broker, self._groups.stream, self._groups.group))
        identity = WorkerReport(
            name=self._trajectories.name, stage=SCORING, pool=self._pool.name, fingerprint=self._scorer.fingerprint
        )
        if self._shared_device:
            background.append(self._shared_device.serve())
        await race(gather_or_cancel(*consumers), *background, send_heartbeats(self._broker, identity, self._totals))

    async def close(self) -> None:
        await self._runners.close()

    async def _handle_trajectories(self, entries: list[tuple[Entry, list[Trajectory]]]) -> None:
        """Score each trajectory, or hand it over to be gathered if a reward needs its whole group."""
        singles, self._last_passed_over = [], 0
        for entry, [trajectory] in entries:
            if not self._scorer.choice.owes_score(trajectory.meta):
                self._last_passed_over += 1
                self._trajectories.finish(entry.id)
            elif self._scorer.needs_group(trajectory.meta):
                self._trajectories.finish(entry.id, [self._member_output(trajectory)])
            else:
                on_score = partial(self._finish_trajectory, entry)
                singles.append([PendingSample(trajectory, on_score, work=self._trajectories.work_on(entry))])
        await self._score(singles)

    async def _limit_gathering(self) -> Callable[[bytes], bool] | None:
        """While many groups wait, return a test for the shares whose samples may still be gathered.

        A client slows down only when `trajectories` is long, so the samples of a client that floods are left there.
        """
        waiting = await self._broker.call("XLEN", self._groups.stream)
        if waiting <= _MAX_WAITING_GROUPS:
            return None
        queues = await self._groups.queues()
        return lambda share: not share or (queues.get(share, 0) < _SHORT_QUEUE and waiting < 2 * _MAX_WAITING_GROUPS)

    async def _handle_groups(self, entries: list[tuple[Entry, list[Trajectory]]]) -> None:
        """Score groups that have been gathered."""
        groups = []
        for entry, members in entries:
            self._last_group_size = len(members)
            on_score = partial(self._finish_member, entry, len(members))
            work = self._groups.work_on(entry)
            groups.append([PendingSample(trajectory, on_score, work=work) for trajectory in members])
        await self._score(groups)

    async def _score(self, groups: list[list[PendingSample]]) -> None:
        """Fail the samples that cannot be scored, and pass the others to the scorer."""
        scorable_groups = []
        for group in groups:
            scorable = []
            for pending in group:
                if reason := _reason_not_to_score(pending.trajectory, self._scorer.choice):
                    failure = self._combiner.failed_score(pending.trajectory.meta, reason)
                    pending.on_score(replace(failure, traceback=pending.trajectory.traceback))
                else:
                    scorable.append(pending)
            if scorable:
                scorable_groups.append(scorable)
        if scorable_groups:
            async with self._shared_device.device() if self._shared_device else contextlib.nullcontext():
                await self._scorer.score(scorable_groups)

    def _finish_trajectory(self, entry: Entry, score: ScoreMessage) -> None:
        self._trajectories.finish(entry.id, [self._score_output(score)])

    def _finish_member(self, entry: Entry, group_size: int, score: ScoreMessage) -> None:
        self._groups.finish(entry.id, [self._score_output(score, score.meta.index)], parts=group_size)

    def _give_up_trajectory(self, meta: SampleMeta, reason: str) -> list[OutputEntry]:
        """Return the failure to publish for a trajectory that goes to `dead`, so that nobody waits for its score."""
        if self._scorer.needs_group(meta):
            return [self._member_output(Trajectory.failed(meta, reason))]
        return [self._score_output(self._combiner.failed_score(meta, reason))]

    def _give_up_group(self, meta: SampleMeta, reason: str) -> list[OutputEntry]:
        """Return a failed score for each sample of a group that goes to `dead`."""
        members = (meta.for_sample(index, meta.policy_version) for index in range(meta.size))
        return [self._score_output(self._combiner.failed_score(member, reason), member.index) for member in members]

    def _member_output(self, trajectory: Trajectory) -> OutputEntry:
        """Return the output that adds a trajectory to its group in Redis."""
        meta = trajectory.meta
        member = GroupMember(f"{meta.group}/{meta.round}", meta.index, meta.size)
        fields = encode_member(replace(meta, id=meta.group, index=0), trajectory)
        return OutputEntry(self._groups.stream, fields, member=member)

    def _score_output(self, score: ScoreMessage, part: int = -1) -> OutputEntry:
        """Count a score, and return the output that sends it to the trainer or to the client that asked for it."""
        self.finished += 1
        self._failed += score.status == "failed"
        keys = self._broker.keys
        stream = keys.reply(score.meta.reply) if score.meta.kind == "client" else keys.scores
        return OutputEntry(stream, encode(score), part)

    def _room_for_trajectories(self, held: int) -> int:
        """Return how many more trajectories to read.

        A slow pool has little room, and would fall behind if it passed over other pools' samples one at a time. So each
        read that finds such samples makes the next read larger.
        """
        room = self._runners.capacity - held
        return room + min(2 * self._last_passed_over, _MAX_EXTRA_ROOM) if room > 0 else room

    def _room_for_groups(self, held: int) -> int:
        """Return how many more groups to read. Until the size of a group is known, read one at a time."""
        if self._last_group_size <= 1:
            return 1 - held
        return max(1, self._runners.capacity // self._last_group_size) - held

    def _totals(self) -> WorkTotals:
        """Return the heartbeat's figures from the busier consumer, since the other may only be gathering groups."""
        consumers = (self._trajectories, self._groups)
        totals = (consumer.meter.totals(self.finished, self._failed) for consumer in consumers)
        return max(totals, key=lambda each: each.busy)


def _decode_one(fields: Fields) -> list[Trajectory]:
    return [decode(Trajectory, fields)]


def _reason_not_to_score(trajectory: Trajectory, choice: RewardChoice) -> str | None:
    if trajectory.status == "failed":
        return f"no response to score: {trajectory.error}"
    if 0 < trajectory.meta.deadline < time.time():
        return "its client's deadline had passed"
    return choice.problem(trajectory.meta)
