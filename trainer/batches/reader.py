"""Reading the streams `trajectories` and `scores` into groups. This goes on while a step is computed."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from infra.errors import RunError
from infra.messages.codec import BadEntry, Fields, decode, encode
from infra.messages.tokens import Tokens
from infra.messages.types import Prompt, Row, SampleMeta, ScoreMessage, Trajectory
from infra.streams.broker import Broker
from infra.streams.consume import EntryHandler, consume
from infra.streams.consumer import Consumer, Entry, OutputEntry
from infra.streams.keys import TRAINER
from infra.streams.large_store import GONE, LargeValueReader
from infra.tasks import gather_or_cancel
from trainer.batches.groups import Group, with_large_values
from trainer.batches.join import GroupKey, PendingGroup, key_of
from trainer.batches.outdated import IsOutdated

log = logging.getLogger(__name__)

_ENTRIES_PER_READ = 512  # Admission bounds the total number of entries.
_MOST_MIXED_ROUNDS = 3

Message = Trajectory | ScoreMessage


class GroupReader:
    """The trainer's consumer of trajectories and scores. It holds each group until the group is acknowledged.

    A group is scored again if one of its scores is outdated, or if its scores come from two versions of a reward. If
    the share of failed trajectories in such a group exceeds `max_failed`, the group is generated again instead.
    """

    def __init__(
        self,
        broker: Broker,
        is_wanted: Callable[[SampleMeta], bool],
        on_shadow_score: Callable[[ScoreMessage], None],
        is_outdated: IsOutdated = lambda entry_id, score: False,
        max_failed: float = 1.0,
    ) -> None:
        """A message that is not wanted, such as a duplicate of one that was trained on, is acknowledged at once."""
        self._keys = broker.keys
        self._is_wanted = is_wanted
        self._on_shadow_score = on_shadow_score
        self._is_outdated = is_outdated
        self._max_failed = max_failed
        self._trajectories = Consumer(broker, broker.keys.trajectories, TRAINER, sole=True)
        self._scores = Consumer(broker, broker.keys.scores, TRAINER, sole=True)
        self._large_values = LargeValueReader(broker)
        self._arrival = asyncio.Event()
        self.pending: dict[GroupKey, PendingGroup] = {}
        self.finished: dict[GroupKey, Group] = {}
        """The pending groups that are complete."""
        self.scored_counts: dict[GroupKey, int] = {}
        """The number of samples in each pending group that have all their scores."""
        self.completions = 0
        """How often a group has become complete."""
        self.resets = 0
        """How often `reset` has been called."""

    async def serve(self, stop: asyncio.Event) -> None:
        """Read both streams until `stop` is set."""
        trajectories = self._handler(self._keys.trajectories, _decode_trajectory, Trajectory.failed)
        scores = self._handler(self._keys.scores, partial(decode, ScoreMessage), _failed_score)
        await gather_or_cancel(consume(self._trajectories, trajectories, stop), consume(self._scores, scores, stop))

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Test the condition after each message and each reset, until it holds."""
        while not condition():
            self._arrival.clear()
            await self._arrival.wait()

    async def groups(self, keys: Sequence[GroupKey]) -> list[Group] | None:
        """Waits until these groups are complete, and returns them with their large values.

        Returns None if the reader was reset meanwhile.
        """
        resets = self.resets
        for key in keys:
            await self.wait_until(lambda: key in self.finished or self.resets != resets)  # noqa: B023
        metas = [each.trajectory.meta for key in keys for each in self.finished.get(key, ())]
        found = await self._large_values.read(metas)
        # If Redis has lost a trajectory, its sample is generated again, and a score could belong to either attempt.
        await self.reset_if_redis_lost_entries()
        if self.resets != resets or not all(key in self.finished for key in keys):
            return None
        if lacking := [meta.group for meta in metas if meta.large and meta.large not in found]:
            log.warning("%s of %s, so the archive will lack them", GONE, lacking[0])
        if found:
            self.finished |= {key: with_large_values(self.finished[key], found) for key in keys}
        return [self.finished[key] for key in keys]

    async def reset_if_redis_lost_entries(self) -> None:
        for consumer in (self._trajectories, self._scores):
            missing = self._held_entries(consumer) - await consumer.pending()
            if missing and missing & self._held_entries(consumer):  # They may have been acknowledged meanwhile.
                log.warning("Redis has lost its last writes. The samples in them are generated or scored again")
                self.reset()

    def reset(self) -> None:
        """Forget what was read and not acknowledged, and read it from Redis again, as a new trainer would."""
        self.pending.clear()
        self.finished.clear()
        self.scored_counts.clear()
        self._trajectories.forget()
        self._scores.forget()
        self.resets += 1
        self._arrival.set()

    def regenerate_stale(self, groups: Iterable[Group], oldest_version: int) -> bool:
        """Regenerates each group with a sample from before `oldest_version`. Returns whether there was such a group."""
        found = False
        for group in groups:
            generated = [trajectory for trajectory, _ in group if trajectory.status == "generated"]
            if any(trajectory.meta.policy_version < oldest_version for trajectory in generated):
                found, first = True, generated[0]
                meta = replace(first.meta, round=first.meta.round + 1, policy_version=oldest_version)
                if (key := key_of(meta)) in self.finished:
                    self._start_round(self.pending[key], [replace(first, meta=meta)], regenerate=True)
                    self._review(key)
        return found

    def acknowledge(self, groups: Iterable[Group]) -> None:
        """Let Redis forget these groups. `is_wanted` must already be false for them."""
        for group in groups:
            done = self.pending.pop(key := key_of(group[0].trajectory.meta), PendingGroup(0))
            self.finished.pop(key, None)
            self.scored_counts.pop(key, None)
            for entry_id in done.trajectory_entries:
                self._trajectories.finish(entry_id)
            for entry_id in done.score_entries:
                self._scores.finish(entry_id)

    def _handler(
        self, stream: str, read: Callable[[Fields], Message], failed: Callable[[SampleMeta, str], Message]
    ) -> EntryHandler[Message]:
        """Returns a stream's handler. `failed` makes a stand-in for an unreadable entry, so its group can complete."""

        async def add_all(batch: list[tuple[Entry, Message]]) -> None:
            for entry, message in batch:
                self._add(entry.id, message)
            for key in self.pending.keys() & {key_of(message.meta) for _, message in batch}:
                self._review(key)
            self._arrival.set()

        def give_up(meta: SampleMeta, reason: str) -> list[OutputEntry]:
            return [OutputEntry(stream, encode(failed(meta, reason)))] if self._is_wanted(meta) else []

        return EntryHandler(lambda held: _ENTRIES_PER_READ, read, add_all, give_up)

    def _held_entries(self, consumer: Consumer) -> set[bytes]:
        groups = self.pending.values()
        return set().union(*(g.score_entries if consumer is self._scores else g.trajectory_entries for g in groups))

    def _review(self, key: GroupKey) -> None:
        """Bring `finished` and `scored_counts` up to date for a pending group that has changed."""
        group = self.pending[key]
        self.scored_counts[key] = group.scored_count()
        if completed := group.completed():
            self.finished[key] = completed
            self.completions += 1
        else:
            self.finished.pop(key, None)

    def _add(self, entry_id: bytes, message: Message) -> None:
        meta = message.meta
        if isinstance(message, ScoreMessage) and not message.pools:
            if message.error != GONE:  # Otherwise the pool came too late, and has missed the sample.
                self._on_shadow_score(message)
            self._scores.finish(entry_id)
        elif not self._is_wanted(meta):
            (self._scores if isinstance(message, ScoreMessage) else self._trajectories).finish(entry_id)
        else:
            group = self.pending.setdefault(key_of(meta), PendingGroup(meta.size))
            group.add(entry_id, message)
            if isinstance(message, ScoreMessage) and self._is_outdated(entry_id, message):
                group.rounds_to_rescore.add(meta.round)
            if group.rounds_to_rescore:
                self._rescore_if_complete(group)

    def _rescore_if_complete(self, group: PendingGroup) -> None:
        """If a complete group has an unusable score, have all of it scored again: a reward may compare its samples."""
        completed = group.completed()
        if not completed or completed[0].trajectory.meta.round not in group.rounds_to_rescore:
            return
        if len(group.mixed_rounds) > _MOST_MIXED_ROUNDS:
            raise RunError("the reward workers of one pool run different versions of its rewards. Restart the old ones")
        again = [replace(t, meta=replace(t.meta, round=t.meta.round + 1)) for t, _ in completed]
        failed = sum(trajectory.status == "failed" for trajectory in again)
        self._start_round(group, again, regenerate=failed > self._max_failed * len(again))

    def _start_round(self, group: PendingGroup, trajectories: Sequence[Trajectory], *, regenerate: bool) -> None:
        """Send out the trajectories to be scored again, or their prompt to be generated again.

        The new entries are written atomically with the acknowledgement of an old entry, so they are written only once.
        """
        old_entry, _ = group.trajectories[0]
        group.trajectory_entries.remove(old_entry)
        if regenerate and (prompt := next(filter(None, map(_prompt_of, trajectories)), None)):
            outputs = [OutputEntry(self._keys.prompts, encode(prompt))]
        else:
            outputs = [OutputEntry(self._keys.trajectories, encode(trajectory)) for trajectory in trajectories]
        self._trajectories.finish(old_entry, outputs)
        group.trajectories.clear()


def _prompt_of(trajectory: Trajectory) -> Prompt | None:
    """Returns the prompt that the trajectory answers, or None if the trajectory does not hold its row."""
    meta, sample = trajectory.meta, trajectory.sample
    row = Row(
        prompt=sample.prompt, ground_truth=sample.ground_truth, data_source=sample.data_source, extra=sample.extra
    )
    return Prompt(meta=replace(meta, id=meta.group, index=0), row=row) if sample.prompt else None


def _decode_trajectory(fields: Fields) -> Trajectory:
    """Raises BadEntry also for tokens that cannot be trained on, so that they fail one sample and not the step."""
    trajectory = decode(Trajectory, fields)
    if trajectory.meta.kind == "train" and trajectory.status == "generated":
        try:
            sampled = len(Tokens.unpack(trajectory.tokens).log_probs)
        except ValueError as error:
            raise BadEntry(str(error)) from error
        sample = trajectory.sample
        if sample.reply_lengths and not (
            min(sample.reply_lengths) > 0 and sum(sample.reply_lengths) == sampled == sample.token_count
        ):
            raise BadEntry("the lengths of the replies do not add up to the sampled tokens")
    return trajectory


def _failed_score(meta: SampleMeta, reason: str) -> ScoreMessage:
    return ScoreMessage(meta=meta, pool="unknown", status="failed", error=reason)
