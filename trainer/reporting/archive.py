"""Writing the archive of scored samples, which `rewardstream score` can read, and the files of failures."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from infra.archive_values import write_large_values
from infra.messages.sample import Sample, without_repeats
from infra.output import atomically
from trainer.batches.groups import Group, ScoredTrajectory, large_values_of


def write_archive(path: Path, step: int, groups: Sequence[Group], dropped: Collection[int] = ()) -> None:
    """Write one JSON line for each sample, with its score. A sample whose rollout failed has no text, and no line.

    The rows' large values go to a file of their own. Only the lines that refer to it have format 2.
    """
    places = write_large_values(path, large_values_of(groups))
    _write(
        path,
        (
            _line_of(scored, step, places, is_dropped=index in dropped)
            | {"archive_format": 2 if scored.trajectory.meta.large else 1}
            for index, group in enumerate(groups)
            for scored in group
            if scored.trajectory.status == "generated"
        ),
    )


def write_failures(path: Path, step: int, groups: Sequence[Group], *, is_archived: bool) -> None:
    """Write one JSON line for each failed sample, with its cause. Without failures, there is no file.

    If the archive lacks a sample, its line here also has the fields of an archive's line. That is so for a failed
    rollout, and for every sample unless the batch `is_archived`.
    """

    def is_whole(scored: ScoredTrajectory) -> bool:
        return scored.trajectory.status == "failed" or not is_archived

    if not (failed := [scored for group in groups for scored in group if scored.score.status == "failed"]):
        path.unlink(missing_ok=True)  # The step may have stopped the run before a reward was fixed.
        return
    places = write_large_values(path, large_values_of([list(filter(is_whole, failed))]))
    _write(
        path,
        (
            {"id": scored.score.meta.id, "error": scored.score.error, "traceback": scored.score.traceback}
            | (_line_of(scored, step, places) if is_whole(scored) else {})
            | {"format": 2 if is_whole(scored) and scored.trajectory.meta.large else 1}
            for scored in failed
        ),
    )


def _line_of(
    scored: ScoredTrajectory, step: int, places: Mapping[str, Any], *, is_dropped: bool = False
) -> dict[str, Any]:
    """Return a sample's fields and its score. `places` says where the large values of each digest are."""
    trajectory, score = scored
    return (
        {"id": trajectory.meta.id}
        | _fields_of(trajectory.sample)
        | {"final": trajectory.sample.final}
        | {"step": step, "group": trajectory.meta.group, "policy_version": trajectory.meta.policy_version}
        | ({} if trajectory.fixed_reward is None else {"fixed_reward": trajectory.fixed_reward})
        | ({"per_turn": score.parts.per_turn} if score.parts and score.parts.per_turn else {})
        | {"dropped": is_dropped, "score": score.report()}
        | ({"large": places.get(digest, {"digest": digest})} if (digest := trajectory.meta.large) else {})
    )


def _fields_of(sample: Sample) -> dict[str, Any]:
    """Return the sample's fields, without `branches` if those only repeat the messages."""
    branches = {"branches": without_repeats(sample.branches)} if len(sample.branches) > 1 else {}
    return {name: getattr(sample, name) for name in Sample.__slots__ if name != "branches"} | branches


def _write(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with atomically(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, default=repr, skipkeys=True) + "\n" for row in rows)
