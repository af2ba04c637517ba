"""The list of samples that match a filter, and how many of them each step has."""

import re
from typing import Any

from rewardstream.dashboard.index.snapshot import IndexSnapshot, with_ids
from rewardstream.dashboard.stored.samples import CONVERSATION_FIELDS, StoredSample
from rewardstream.dashboard.stored.texts import question_of, searched_texts
from rewardstream.dashboard.views.conversations import parts_of
from rewardstream.dashboard.views.filters import SampleFilter
from rewardstream.dashboard.views.shadow import scales

_PAGE = 50
_MOST_PARTED = 20
_EXCERPT, _BEFORE_A_MATCH = 240, 60

# The gap compares two rewards that may have different scales, so each is first standardised over the whole run.
_GAP = "(real_reward - $real_mean) / $real_deviation - (reward - $shadow_mean) / $shadow_deviation"
_WITH_SHADOW = f"""
    (FROM samples WHERE kind = 'train') JOIN (
        SELECT id, reward AS shadow, outcome AS shadow_outcome, cause AS shadow_cause, {_GAP} AS gap
        FROM shadow WHERE pool = $pool
    ) USING (id)
"""
_WITHOUT_SHADOW = "(SELECT *, NULL::DOUBLE AS shadow, NULL::DOUBLE AS gap FROM samples)"


def list_samples(index: IndexSnapshot, wanted: SampleFilter) -> dict[str, Any]:
    """Return one page of the matching samples, and their number and mean reward, in all and for each step."""
    values = wanted.parameters | ({} if wanted.pool is None else scales(index, wanted.pool))
    order = f"sorted_by {wanted.order} NULLS LAST, step DESC, batch, position"
    # A search or a join is done once for all three results. A plain filter is cheaper to repeat than to store.
    kept = "NOT MATERIALIZED" if wanted.q is None and wanted.pool is None else "MATERIALIZED"
    sql = f"""
        WITH hits AS {kept} (
            SELECT batch, step, position, in_archive, in_failures, reward, shadow, gap, {wanted.sorted_by} AS sorted_by
            FROM {_WITHOUT_SHADOW if wanted.pool is None else _WITH_SHADOW} WHERE {wanted.where}
        ),
        page AS (FROM hits ORDER BY {order} LIMIT {_PAGE} OFFSET {_PAGE * (wanted.page - 1)}),
        counts AS (SELECT batch, count(*) AS count, count(reward) AS scored, avg(reward) AS mean FROM hits GROUP BY ALL)
        SELECT (SELECT list(page ORDER BY {order}) FROM page) AS page, (SELECT list(counts) FROM counts) AS counts
    """
    [found] = index.rows(sql, values, batch=wanted.batch)
    counts = found["counts"] or []
    scored = sum(each["scored"] for each in counts)
    return {
        "count": sum(each["count"] for each in counts),
        "mean": sum(each["scored"] / scored * each["mean"] for each in counts if each["scored"]) if scored else None,
        "by_batch": {each["batch"]: [each["count"], each["mean"]] for each in counts},
        "page_size": _PAGE,
        "samples": [_summary(index, row, wanted) for row in found["page"] or []],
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
