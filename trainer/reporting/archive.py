"""Writing the archive of scored samples, which `rewardstream score` can read, and the files of failures."""

import contextlib
import json
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from infra.archive_values import write_large_values
from infra.messages.sample import Sample, without_repeats
from infra.messages.types import Trajectory
from infra.output import atomically
from trainer.batches.groups import Group, large_values_of

FAILURES_FORMAT = 1


def write_archive(path: Path, step: int, groups: Sequence[Group], dropped: Collection[int] = ()) -> None:
    """Write one JSON line for each sample, with its score. A sample whose rollout failed has no text, and no line.

    The rows' large values go to a file of their own. Only the lines that refer to it have format 2.
    """
    places = write_large_values(path, large_values_of(groups))
    _write(
        path,
        (
            {"id": trajectory.meta.id}
            | _fields_of(trajectory.sample)
            | {"final": trajectory.sample.final}
            | {"step": step, "group": trajectory.meta.group, "policy_version": trajectory.meta.policy_version}
            | ({} if trajectory.fixed_reward is None else {"fixed_reward": trajectory.fixed_reward})
            | ({"per_turn": score.parts.per_turn} if score.parts and score.parts.per_turn else {})
            | {"dropped": index in dropped, "score": score.report()}
            | ({"large": places.get(digest, {"digest": digest})} if (digest := trajectory.meta.large) else {})
            | {"archive_format": 2 if digest else 1}
            for index, group in enumerate(groups)
            for trajectory, score in group
            if trajectory.status == "generated"
        ),
    )


def write_failures(path: Path, groups: Sequence[Group]) -> None:
    """Write one JSON line for each failed sample, with its cause. Without failures, no file is written.

    The line of a failed rollout also has its conversation so far, which the archive does not have.
    """
    lines = [
        {"id": score.meta.id, "error": score.error, "traceback": score.traceback, "format": FAILURES_FORMAT}
        | (_whole_conversations_of(trajectory) if trajectory.status == "failed" else {})
        for group in groups
        for trajectory, score in group
        if score.status == "failed"
    ]
    if lines:
        _write(path, lines)


def _fields_of(sample: Sample) -> dict[str, Any]:
    return {name: getattr(sample, name) for name in Sample.__slots__ if name != "branches"} | _conversations_of(sample)


def _conversations_of(sample: Sample) -> dict[str, Any]:
    """Return the sample's `messages`, and its `branches` unless they only repeat the messages."""
    branches = {"branches": without_repeats(sample.branches)} if len(sample.branches) > 1 else {}
    return {"messages": sample.messages} | branches


def _whole_conversations_of(trajectory: Trajectory) -> dict[str, Any]:
    """Return the conversations with the whole text of a large prompt, since failures have no file of large values."""
    conversations = _conversations_of(trajectory.sample)
    with contextlib.suppress(ValueError):  # The rollout may have failed because the values are damaged.
        return trajectory.large_values.restore(conversations) if trajectory.large_values else conversations
    return conversations


def _write(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with atomically(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, default=repr, skipkeys=True) + "\n" for row in rows)
