"""The index's two tables, `samples` and `shadow`: their columns, and how a run's files become their rows."""

import hashlib
import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import pyarrow as pa

from rewardstream.dashboard.index.causes import cause_of
from rewardstream.dashboard.stored.batches import StoredBatch
from rewardstream.dashboard.stored.samples import StoredSample, StoredScore, read_batch
from rewardstream.dashboard.stored.shadow import ShadowPart, read_shadow_part
from rewardstream.dashboard.stored.texts import question_of, searched_texts
from trainer.algorithms.rounding import is_close

FORMAT = 3
"""The version of the tables. An index of another version is built again."""

_ERROR_CHARACTERS = 1000

_SCORE_COLUMNS = [
    ("outcome", pa.string()),
    ("reward", pa.float64()),
    ("cause", pa.string()),
    ("error", pa.string()),
]
SAMPLES = pa.schema(
    [
        ("batch", pa.string()),
        ("kind", pa.string()),
        ("step", pa.int64()),
        ("position", pa.int32()),
        ("in_archive", pa.int64()),
        ("in_failures", pa.int64()),
        ("id", pa.string()),
        ("group_id", pa.string()),
        ("rewards_differ", pa.bool_()),  # Within the group.
        ("dropped", pa.bool_()),
        ("prompt_key", pa.string()),  # The same for each group of one row of the data, in every run.
        ("question", pa.string()),
        ("source", pa.string()),
        ("tokens", pa.int32()),
        ("stop", pa.string()),
        ("staleness", pa.int64()),
        ("numbers", pa.map_(pa.string(), pa.float64())),  # Under the keys reward/NAME and metrics/KEY.
        *_SCORE_COLUMNS,
        ("replies", pa.string()),  # In lower case, as is the next.
        ("context", pa.string()),
    ]
)
SHADOW = pa.schema(
    [
        ("pool", pa.string()),
        ("step", pa.int64()),
        ("in_shadow", pa.int64()),
        ("id", pa.string()),
        ("real_reward", pa.float64()),
        *_SCORE_COLUMNS,
    ]
)

TableRow = tuple[Any, ...]


def sample_rows(batch: StoredBatch) -> Iterator[TableRow]:
    differing: set[str] = set()
    for group, numbered in groupby(enumerate(read_batch(batch)), lambda each: each[1][1].group):
        members = list(numbered)
        rewards = [sample.score.reward for _, (_, sample) in members if sample.score.reward is not None]
        if rewards and not is_close(min(rewards), max(rewards)):
            differing.add(group)
        first = members[0][1][1]
        row_columns = (_prompt_key(first), question_of(first), first.data_source)
        for position, (place, sample) in members:
            version = sample.policy_version if batch.kind == "train" else None
            replies, context = searched_texts(sample)
            yield (
                *(batch.name, batch.kind, batch.step, position, *place),
                *(sample.id, group, group in differing, sample.dropped, *row_columns),
                *(sample.token_count, sample.stop_reason, None if version is None else batch.step - 1 - version),
                _numbers(sample.score),
                *_score_columns(sample.outcome, sample.score),
                *(replies.lower(), context.lower()),
            )


def shadow_rows(part: ShadowPart) -> Iterator[TableRow]:
    for offset, score in read_shadow_part(part):
        yield score.pool, score.step, offset, score.id, score.real_reward, *_score_columns(score.status, score)


def as_stored(text: str) -> str:
    """Return the text as the index has it. Half of a surrogate pair, which UTF-8 cannot hold, becomes "?"."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def _score_columns(outcome: str, score: StoredScore) -> TableRow:
    if outcome in ("scored", "skipped"):
        return outcome, score.reward, None, None
    error = score.error or "no cause was given"
    return outcome, score.reward, cause_of(error), error[:_ERROR_CHARACTERS]


def _numbers(score: StoredScore) -> list[tuple[str, float]]:
    numbers = {f"reward/{name}": value for name, value in score.rewards.items() if value is not None}
    for key, value in score.metrics.items():
        if isinstance(value, int | float) and abs(value) < 1e300:
            numbers[as_stored(f"metrics/{key}")] = float(value)
    return list(numbers.items())


def _prompt_key(sample: StoredSample) -> str | None:
    if not sample.prompt:
        return None
    row = [sample.prompt, sample.ground_truth, sample.data_source, sample.extra]
    return hashlib.sha256(json.dumps(row).encode()).hexdigest()[:16]
