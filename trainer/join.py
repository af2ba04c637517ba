"""Joining scores to trajectories, in whatever order they arrive."""

from dataclasses import dataclass, field, replace

from infra.messages.types import Score, Ticket, Trajectory
from trainer.batch import Group, Scored

GroupKey = tuple[str, int, int]


def key_of(ticket: Ticket) -> GroupKey:
    """The kind, the step and the prompt's number."""
    return ticket.kind, ticket.step, ticket.number


@dataclass(slots=True)
class OpenGroup:
    """All that has arrived of one group. Its entries stay pending in Redis until it has been written down."""

    size: int
    trajectories: dict[int, tuple[bytes | None, Trajectory]] = field(default_factory=dict)
    """By the sample's index, in its latest round."""
    scores: dict[tuple[int, int], tuple[bytes | None, Score]] = field(default_factory=dict)
    """By the sample's index and the round."""
    trajectory_entries: list[bytes] = field(default_factory=list)
    score_entries: list[bytes] = field(default_factory=list)

    def add(self, entry_id: bytes | None, message: Trajectory | Score) -> None:
        """The first to arrive counts. A stand-in for an unreadable entry has no id."""
        index, round_ = message.ticket.index, message.ticket.round
        if isinstance(message, Score):
            self.scores.setdefault((index, round_), (entry_id, message))
        elif index not in self.trajectories or self.trajectories[index][1].ticket.round < round_:
            self.trajectories[index] = entry_id, message
        if entry_id:
            (self.score_entries if isinstance(message, Score) else self.trajectory_entries).append(entry_id)

    def score_of(self, index: int) -> tuple[bytes | None, Score] | None:
        if index not in self.trajectories:
            return None
        return self.scores.get((index, self.trajectories[index][1].ticket.round))

    def joined(self) -> Group | None:
        """The group, once each of its samples has a trajectory and a score."""
        group = []
        for index in range(self.size):
            if (found := self.score_of(index)) is None:
                return None
            trajectory, score = self.trajectories[index][1], found[1]
            if trajectory.status == "failed" and score.status != "failed":
                score = replace(score, status="failed", reward=None, error=trajectory.error)
            group.append(Scored(trajectory, score))
        return group
