"""Which prompts a step trains on, and how far generation may run ahead of training. These are pure functions."""

from collections.abc import Mapping
from itertools import takewhile
from typing import NamedTuple

from infra.settings.schema import TrainerSettings
from trainer.batches.groups import Group, has_baseline, has_signal
from trainer.batches.position import Position


class BatchChoice(NamedTuple):
    """The finished prompts that a step would use now, by their numbers and in ascending order."""

    kept: list[int]
    dropped: list[int]
    """The prompts that dynamic sampling replaces. One more prompt is admitted for each."""
    is_ready: bool
    """Whether the step may start. Otherwise it needs more groups, or a straggler that cannot wait any longer."""


def choose_batch(
    position: Position, version: int, finished: Mapping[int, bool], settings: TrainerSettings
) -> BatchChoice:
    """Chooses the prompts of the step that starts from the policy version `version`.

    `finished` has the unused prompts whose groups are scored, and says of each whether it `is_droppable`. Call this
    again as more groups finish, until the choice is ready.
    """
    if settings.takes_prompts_in_order:
        return _choose_in_order(position, finished, settings)
    oldest_first = sorted(finished)
    # Droppable groups are dropped wherever they stand, so that a group that finishes later never undoes a replacement.
    dropped = [number for number in oldest_first if finished[number]][: settings.max_dropped]
    kept = sorted(finished.keys() - dropped)[: settings.groups_per_step]
    is_full = len(kept) == settings.groups_per_step
    return BatchChoice(kept, dropped, is_full and _others_can_wait(position, version, kept, dropped, settings))


def is_droppable(group: Group, settings: TrainerSettings) -> bool:
    """Returns whether dynamic sampling may replace the group: it has two or more rewards, and they are all equal."""
    return bool(settings.max_dropped) and has_baseline(group) and not has_signal(group, settings.turn_discount)


def admit_until(version: int, dropped: int, settings: TrainerSettings) -> int:
    """Returns the number of the first prompt that is not admitted at the policy version `version`.

    Prompts for the next `lookahead + 1` steps are admitted, and one more for each group dropped so far.
    """
    return min(version + settings.steps_ahead + 1, settings.steps) * settings.groups_per_step + dropped


def _choose_in_order(position: Position, finished: Mapping[int, bool], settings: TrainerSettings) -> BatchChoice:
    kept: list[int] = []
    dropped: list[int] = []
    for number in position.unused():
        if number not in finished or len(kept) == settings.groups_per_step:
            break
        (dropped if finished[number] and len(dropped) < settings.max_dropped else kept).append(number)
    return BatchChoice(kept, dropped, len(kept) == settings.groups_per_step)


def _others_can_wait(
    position: Position, version: int, kept: list[int], dropped: list[int], settings: TrainerSettings
) -> bool:
    """Returns whether the later steps, taking the oldest first, can train on every overtaken prompt in time."""
    taken = {*kept, *dropped}
    overtaken = (number for number in takewhile(lambda n: n < kept[-1], position.unused()) if number not in taken)
    return all(
        version + 1 + rank // settings.groups_per_step <= position.admitted_at(number, version) + settings.max_staleness
        for rank, number in enumerate(overtaken)
    )
