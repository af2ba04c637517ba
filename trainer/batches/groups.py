"""Scored groups, and the batch that one step makes of them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from infra.messages.large_values import LargeValues
from infra.messages.types import ScoreMessage, Trajectory
from infra.settings.schema import TrainerSettings
from trainer.algorithms.credit import returns_by_turn
from trainer.algorithms.rounding import merge_close
from trainer.batches.position import Position


class ScoredTrajectory(NamedTuple):
    """A trajectory with its score, which is the sum over all pools."""

    trajectory: Trajectory
    score: ScoreMessage


Group = list[ScoredTrajectory]
"""The samples of one prompt."""


@dataclass(frozen=True, slots=True)
class Batch:
    """The groups of one step, with the settings of its update. The journal stores it, so the step can be replayed."""

    step: int
    groups: list[Group]
    """All groups that the step has consumed, in the order of their prompts."""
    dropped: list[int]
    """The indexes in `groups` of those that dynamic sampling has replaced. They are not trained on."""
    position: Position
    """The run's position in the data after this step."""
    settings: TrainerSettings
    max_new_tokens: int
    """`rollout.max_new_tokens`, by which `trainer.average: constant` divides the loss."""

    @property
    def kept(self) -> list[Group]:
        """The groups to train on."""
        return [group for index, group in enumerate(self.groups) if index not in self.dropped]


def with_large_values(group: Group, by_digest: Mapping[str, LargeValues]) -> Group:
    """Returns the group, with each trajectory holding the large values that it refers to."""
    return [
        ScoredTrajectory(replace(trajectory, large_values=by_digest.get(trajectory.meta.large)), score)
        for trajectory, score in group
    ]


def large_values_of(groups: Iterable[Group]) -> list[LargeValues]:
    """Returns the large values that the groups' trajectories hold, each once."""
    held = (trajectory.large_values for group in groups for trajectory, _ in group)
    return list({values.digest: values for values in held if values}.values())


def is_compared(score: ScoreMessage) -> bool:
    """Returns whether the sample has a reward to compare with its group. `PerToken` values do not count."""
    return score.reward is not None and not (score.parts and score.parts.is_alone)


def has_token_values(score: ScoreMessage) -> bool:
    return bool(score.parts and score.parts.per_token)


def has_baseline(group: Group) -> bool:
    """Returns whether the group has the two rewards that an advantage needs."""
    return sum(is_compared(score) for _, score in group) > 1


def returns_of(group: Group, turn_discount: float | None) -> list[list[float]]:
    """Returns, for each turn, the values that are compared within the group. The last list stands for all later turns.

    If `turn_discount` is None, every turn has the samples' rewards.
    Values that differ only by rounding come back equal.
    """
    compared = [each for each in group if is_compared(each.score)]
    rewards = [score.reward or 0.0 for _, score in compared]
    given = [score.parts.per_turn if score.parts else [] for _, score in compared]
    if turn_discount is None or not any(given):
        return [merge_close(rewards)]
    per_turn = [
        values or [0.0] * each.trajectory.sample.reply_count for values, each in zip(given, compared, strict=True)
    ]
    return returns_by_turn(rewards, per_turn, turn_discount)


def has_signal(group: Group, turn_discount: float | None = None) -> bool:
    """Returns whether some of the group's samples, replies or tokens are better than others."""
    if any(has_token_values(score) for _, score in group):
        return True
    return any(len(set(returns)) > 1 for returns in returns_of(group, turn_discount))
