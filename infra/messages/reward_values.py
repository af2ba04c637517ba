"""The values that a reward may return in place of one number: one for each reply, or one for each sampled token.

Reward processes import this module, so it uses the standard library only.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True, init=False)
class _Values:
    """A list of numbers that a reward returns."""

    values: list[Any]

    def __init__(self, values: Iterable[Any]) -> None:
        """`values` are numbers, in a list, an array or a tensor."""
        if isinstance(values, Mapping):
            raise TypeError(f"{type(self).__name__} takes a list of numbers, not a mapping")
        object.__setattr__(self, "values", values.tolist() if hasattr(values, "tolist") else list(values))


class PerTurn(_Values):
    """A reward with one value for each reply of the rollout, in the order of time.

    It counts as its sum. With `trainer.credit: turn`, a reply is credited only with the values from its own turn on.

        def calls_a_tool(sample: Sample) -> PerTurn:
            replies = [m["content"] for m in sample.messages if m["role"] == "assistant"][-sample.reply_count :]
            return PerTurn("<tool_call>" in reply for reply in replies)
    """

    __slots__ = ()


class PerToken(_Values):
    """A reward with one value for each sampled token, which is added to that token's advantage.

    It is not part of the sample's reward, so it is not compared with the rest of the group.

        def brief(sample: Sample) -> PerToken:
            return PerToken([-0.001] * sample.token_count)
    """

    __slots__ = ()


class TeacherRatios(PerToken):
    """For each sampled token, a teacher's log-probability less the sampler's. A loss can ask for the teacher's."""

    __slots__ = ()
