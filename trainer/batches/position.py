"""A run's position in its data, when steps may take prompts out of order."""

from bisect import bisect_right
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count
from typing import NamedTuple


class Admission(NamedTuple):
    """The record that the prompts with numbers below `until` had been admitted by the policy version `version`."""

    until: int
    version: int


@dataclass(frozen=True)
class Position:
    """The prompts that steps have used: all those below a watermark, and a set of later ones.

    Here the first step has taken the prompts 0, 1, 3 and 5, out of twelve that were admitted:

        >>> position = Position().after([0, 1, 3, 5], Admission(until=12, version=0))
        >>> position.watermark, position.done, position.stragglers
        (2, (3, 5), (2, 4))
    """

    watermark: int = 0
    """The number of the first prompt that no step has used."""
    done: tuple[int, ...] = ()
    """The prompts beyond the watermark that steps have used, in ascending order."""
    admissions: tuple[Admission, ...] = ()
    """When the prompts from the watermark on were admitted, in ascending order. This limits how long they may wait."""

    @property
    def used(self) -> int:
        """The number of prompts that steps have used."""
        return self.watermark + len(self.done)

    @property
    def end(self) -> int:
        """The number after that of the last prompt that a step has used."""
        return self.done[-1] + 1 if self.done else self.watermark

    @cached_property
    def stragglers(self) -> tuple[int, ...]:
        """The unused prompts that later prompts have overtaken, in ascending order."""
        return tuple(number for number in range(self.watermark, self.end) if number not in self._done_set)

    @cached_property
    def _done_set(self) -> frozenset[int]:
        return frozenset(self.done)

    def is_used(self, number: int) -> bool:
        return number < self.watermark or number in self._done_set

    def unused(self) -> Iterator[int]:
        """Yields the numbers of all unused prompts, in ascending order and without end."""
        return chain(self.stragglers, count(self.end))

    def admitted_at(self, number: int, version: int) -> int:
        """Returns the policy version that admitted an unused prompt. `version` is the current one."""
        index = bisect_right(self.admissions, number, key=lambda admission: admission.until)
        return self.admissions[index].version if index < len(self.admissions) else version

    def after(self, prompts: Collection[int], admission: Admission) -> "Position":
        """Returns the position after a step that has used `prompts`, and during which `admission` was in force."""
        done = {*self.done, *prompts}
        watermark = next(number for number in self.unused() if number not in done)
        is_new = not self.admissions or admission.until > self.admissions[-1].until
        admissions = (*self.admissions, admission) if is_new else self.admissions
        return Position(
            watermark,
            tuple(sorted(number for number in done if number > watermark)),
            tuple(each for each in admissions if each.until > watermark),
        )
