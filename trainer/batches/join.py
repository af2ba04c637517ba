"""Matching each pool's scores to their trajectories, in whatever order the messages arrive."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from infra.messages.totals import add_pools
from infra.messages.types import SampleMeta, ScoreMessage, Trajectory
from trainer.batches.groups import Group, ScoredTrajectory

GroupKey = tuple[str, int, int]
"""What identifies a group: its kind, the step that it evaluates (0 in training), and its prompt's number."""


def key_of(meta: SampleMeta) -> GroupKey:
    return meta.kind, meta.step if meta.kind == "eval" else 0, meta.number


@dataclass(slots=True)
class PendingGroup:
    """The messages of one group that have arrived so far. Their entries stay pending in Redis.

    A group goes through another *round* each time that the trainer has it scored or generated again.
    """

    size: int
    trajectories: dict[int, tuple[bytes, Trajectory]] = field(default_factory=dict)
    """The entry id and the trajectory of each sample's latest round, by the sample's index."""
    scores: dict[tuple[int, int], dict[str, ScoreMessage]] = field(default_factory=dict)
    """The scores by the sample's index and the round, and then by pool."""
    fingerprints: dict[tuple[int, str], str] = field(default_factory=dict)
    """The reward fingerprint of the first score to arrive, by round and pool."""
    mixed_rounds: set[int] = field(default_factory=set)
    """The rounds in which one pool's scores came from different versions of its rewards."""
    rounds_to_rescore: set[int] = field(default_factory=set)
    """The rounds whose scores must not be trained on."""
    trajectory_entries: set[bytes] = field(default_factory=set)
    score_entries: set[bytes] = field(default_factory=set)

    def add(self, entry_id: bytes, message: Trajectory | ScoreMessage) -> None:
        """Record a message. A duplicate within a round is ignored, unless it replaces a score that had failed."""
        index, round_ = message.meta.index, message.meta.round
        if isinstance(message, ScoreMessage):
            self.score_entries.add(entry_id)
            self._note_fingerprint(message)
            by_pool = self.scores.setdefault((index, round_), {})
            if message.pool not in by_pool or by_pool[message.pool].status == "failed":
                by_pool[message.pool] = message
        else:
            self.trajectory_entries.add(entry_id)
            if index not in self.trajectories or self.trajectories[index][1].meta.round < round_:
                self.trajectories[index] = entry_id, message

    def is_generated(self) -> bool:
        """Returns whether every sample has a trajectory, and all of these are from the same round."""
        rounds = {trajectory.meta.round for _, trajectory in self.trajectories.values()}
        return len(rounds) == 1 and all(index in self.trajectories for index in range(self.size))

    def is_scored_by(self, pool: str) -> bool:
        return all(any(score.pool == pool for score in self._scores_of(index)) for index in range(self.size))

    def scored_count(self) -> int:
        """Returns the number of samples that have a trajectory, and a score from every pool."""
        each = map(self._scores_of, range(self.size))
        return sum(len(scores) >= min(score.pools for score in scores) for scores in each if scores)

    def is_complete(self) -> bool:
        return self.is_generated() and self.scored_count() == self.size

    def completed(self) -> Group | None:
        """Returns the group, or None while something is missing."""
        if not self.is_complete():
            return None
        trajectories = (self.trajectories[index][1] for index in range(self.size))
        return [ScoredTrajectory(t, _total_score(t, self._scores_of(t.meta.index))) for t in trajectories]

    def _note_fingerprint(self, score: ScoreMessage) -> None:
        key = score.meta.round, score.pool
        if score.fingerprint and self.fingerprints.setdefault(key, score.fingerprint) != score.fingerprint:
            self.mixed_rounds.add(score.meta.round)
            self.rounds_to_rescore.add(score.meta.round)

    def _scores_of(self, index: int) -> Collection[ScoreMessage]:
        if index not in self.trajectories:
            return ()
        return self.scores.get((index, self.trajectories[index][1].meta.round), {}).values()


def _total_score(trajectory: Trajectory, scores: Collection[ScoreMessage]) -> ScoreMessage:
    score = add_pools(scores)
    if trajectory.fixed_reward is not None:
        return score.with_fixed_reward(trajectory.fixed_reward, trajectory.error)
    if trajectory.status == "failed" and score.status != "failed":
        return replace(score, status="failed", reward=None, error=trajectory.error)
    sample = trajectory.sample
    if score.parts and not score.parts.fits(sample.reply_count, sample.token_count or 0):
        error = "the score's values do not fit the sample's replies and tokens"
        return replace(score, status="failed", reward=None, parts=None, error=error)
    return score
