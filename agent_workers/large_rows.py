"""Putting a row's large values back for its rollouts, and taking them out of the trajectories again."""

from dataclasses import replace

from infra.messages.large_values import LargeValues
from infra.messages.types import Prompt, Row, Trajectory
from infra.streams.large_store import GONE


def whole_row(prompt: Prompt, values: LargeValues | None) -> Row:
    """Return the prompt's row as it is in the data. Raises ValueError if its large values are missing or damaged."""
    if not prompt.meta.large:
        return prompt.row
    if values is None:
        raise ValueError(GONE)
    return Row(**values.restore(prompt.row.fields()))


def with_placeholders(trajectory: Trajectory, row: Row, values: LargeValues) -> Trajectory:
    """Return the trajectory without its row's large values. `row` is the row as its prompt has it."""
    sample = trajectory.sample
    messages, branches = values.with_placeholders([sample.messages, sample.branches])
    return replace(trajectory, sample=replace(sample, **row.fields(), messages=messages, branches=branches))
