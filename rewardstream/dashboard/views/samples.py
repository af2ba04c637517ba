"""The list of samples that match a filter, and how many of them each step has."""

import re
from operator import itemgetter
from typing import Any

from rewardstream.dashboard.index.snapshot import IndexSnapshot, with_ids
from rewardstream.dashboard.stored.samples import CONVERSATION_FIELDS, StoredSample
from rewardstream.dashboard.stored.texts import question_of, searched_texts
from rewardstream.dashboard.views.conversations import parts_of
from rewardstream.dashboard.views.filters import SampleFilter
from rewardstream.dashboard.views.shadow import scales

_PAGE = 50
_MOST_PARTED = 20
_STEPS_IN_A_JOIN = 500
_EXCERPT, _BEFORE_A_MATCH = 240, 60

# The gap compares two rewards that may have different scales, so each is first standardised over the whole run.
_GAP = "(real_reward - $real_mean) / $real_deviation - (reward - $shadow_mean) / $shadow_deviation"
_WITH_SHADOW = f"""
    (FROM samples WHERE kind = 'train' AND {{steps}}) JOIN (
        SELECT id, reward AS shadow, outcome AS shadow_outcome, cause AS shadow_cause, {_GAP} AS gap
        FROM shadow WHERE pool = $pool AND {{steps}}
    ) USING (id)
"""
_WITHOUT_SHADOW = "(SELECT *, NULL::DOUBLE AS shadow, NULL::DOUBLE AS gap FROM samples WHERE {steps})"


def list_samples(index: IndexSnapshot, wanted: SampleFilter) -> dict[str, Any]:
    """Return one page of the matching samples, and their number and mean reward, in all and for each step.

    No query holds the matches of the whole run in memory. The batches are put in the order of their first matches, so
    the first n matches are all in the first n batches, and only those batches are read again.
    """
    values = wanted.parameters | ({} if wanted.pool is None else scales(index, wanted.pool))
    counts = _count_by_batch(index, wanted, values)
    steps = ", ".join(str(each["step"]) for each in counts[: _PAGE * wanted.page]) or "NULL"
    sql = f"""
        FROM {_matches(wanted, f"step IN ({steps})")}
        ORDER BY sorted_by {wanted.order} NULLS LAST, step DESC, batch, position
        LIMIT {_PAGE} OFFSET {_PAGE * (wanted.page - 1)}
    """
    page = index.rows(sql, values, batch=wanted.batch)
    scored = sum(each["scored"] for each in counts)
    return {
        "count": sum(each["count"] for each in counts),
        "mean": sum(each["scored"] / scored * each["mean"] for each in counts if each["scored"]) if scored else None,
        "by_batch": {each["batch"]: [each["count"], each["mean"]] for each in counts},
        "page_size": _PAGE,
        "samples": [_summary(index, row, wanted) for row in page],
    }


def list_parted(index: IndexSnapshot, wanted: SampleFilter) -> list[dict[str, Any]]:
    """Return the samples with the greatest gap within the wanted steps. Unlike a filter, this joins only a few rows."""
    sql = f"""
        SELECT id, reward AS shadow, {_GAP} AS gap, NULL AS sorted_by FROM shadow
        WHERE pool = $pool AND gap IS NOT NULL AND step BETWEEN coalesce($first, 0) AND coalesce($last, 2147483647)
        ORDER BY gap {wanted.order}, in_shadow DESC LIMIT {_MOST_PARTED}
    """
    parted = {row["id"]: row for row in index.rows(sql, wanted.parameters | scales(index, wanted.pool or ""))}
    condition, ids = with_ids(list(parted))
    sql = f"SELECT id, batch, step, in_archive, in_failures FROM samples WHERE kind = 'train' AND {condition}"
    stored = {row["id"]: row for row in index.rows(sql, ids)}
    return [_summary(index, row | stored[name], wanted) for name, row in parted.items() if name in stored]


def _matches(wanted: SampleFilter, steps: str) -> str:
    """Return a subquery for the matching samples whose step meets the condition `steps`."""
    table = (_WITHOUT_SHADOW if wanted.pool is None else _WITH_SHADOW).format(steps=steps)
    columns = f"batch, step, position, in_archive, in_failures, reward, shadow, gap, {wanted.sorted_by} AS sorted_by"
    return f"(SELECT {columns} FROM {table} WHERE {wanted.where})"


def _count_by_batch(index: IndexSnapshot, wanted: SampleFilter, values: dict[str, Any]) -> list[dict[str, Any]]:
    """Return each batch's number of matches and their mean reward, in the order of the batches' first matches."""
    ranges = ["true"]
    if wanted.pool is not None:  # A join holds one of its tables in memory.
        steps = sorted({batch.step for name, batch in index.batches.items() if wanted.batch in (None, name)})
        parts = (steps[start : start + _STEPS_IN_A_JOIN] for start in range(0, len(steps), _STEPS_IN_A_JOIN))
        ranges = [f"step BETWEEN {part[0]} AND {part[-1]}" for part in parts]
    is_descending = wanted.order == "desc"
    columns = f"""
        batch, step, count(*) AS count, count(reward) AS scored, avg(reward) AS mean,
        {"max" if is_descending else "min"}(sorted_by) AS first
    """
    queries = (f"SELECT {columns} FROM {_matches(wanted, each)} GROUP BY ALL" for each in ranges)
    counts = [row for sql in queries for row in index.rows(sql, values, batch=wanted.batch)]
    counts.sort(key=lambda each: (-each["step"], each["batch"]))
    ordered = sorted(
        (each for each in counts if each["first"] is not None), key=itemgetter("first"), reverse=is_descending
    )
    return ordered + [each for each in counts if each["first"] is None]


def _summary(index: IndexSnapshot, row: dict[str, Any], wanted: SampleFilter) -> dict[str, Any]:
    sample = index.sample(row, CONVERSATION_FIELDS)
    return {
        **{name: row[name] for name in ("batch", "step", "shadow", "gap", "sorted_by")},
        **sample.model_dump(include={"id", "group", "data_source", "token_count", "stop_reason"}),
        "outcome": sample.outcome,
        "reward": sample.score.reward,
        "rewards": sample.score.rewards,
        "error": (sample.score.error or "")[:_EXCERPT],
        "question": question_of(sample),
        "turns": len(sample.reply_lengths or ()),
        "branches": len(sample.branches),
        "excerpt": _excerpt(sample, wanted),
    }


def _excerpt(sample: StoredSample, wanted: SampleFilter) -> str:
    """Return the text around the search's first match, or else the start of the last reply, after its thoughts."""
    if wanted.q:
        replies, context = searched_texts(sample)
        for text in {"all": (replies, context), "replies": (replies,), "context": (context,)}[wanted.within]:
            if match := re.search(re.escape(wanted.q), text, re.IGNORECASE):
                start = max(0, match.start() - _BEFORE_A_MATCH)
                return ("…" if start else "") + text[start : match.end() + _EXCERPT - _BEFORE_A_MATCH]
    replies_in_order = [message for message in sample.messages if message.get("role") == "assistant"]
    parts = parts_of(replies_in_order[-1], sample.starts_in_thought) if replies_in_order else []
    return parts[-1]["text"][:_EXCERPT] if parts else ""
