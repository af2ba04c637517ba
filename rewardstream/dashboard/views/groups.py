"""The groups of one batch, and the samples of one group."""

from typing import Any

from rewardstream.dashboard.index.snapshot import IndexSnapshot, NotFound
from rewardstream.dashboard.views.conversations import PLACE_COLUMNS, with_conversations

_GROUPS_PER_PAGE = 100
_MOST_SAMPLES = 64


def list_groups(index: IndexSnapshot, batch: str, differ: bool, page: int | None, group: str | None) -> dict[str, Any]:
    """Return one page of a batch's groups. Without a `page`, it is the page that has `group`."""
    index.batch(batch)
    sql = """
        SELECT group_id AS id, max(question) AS question, min(reward) AS lowest, max(reward) AS highest,
            bool_or(rewards_differ) AS differ, count(cause) AS errors
        FROM samples WHERE batch = $batch GROUP BY group_id ORDER BY min(position)
    """
    every = index.rows(sql, batch=batch)
    groups = [each for each in every if each["differ"] or not differ]
    page = page or 1 + next((place for place, each in enumerate(groups) if each["id"] == group), 0) // _GROUPS_PER_PAGE
    listed = groups[(page - 1) * _GROUPS_PER_PAGE : page * _GROUPS_PER_PAGE]
    return {"groups": listed, "count": len(groups), "of": len(every), "page": page, "page_size": _GROUPS_PER_PAGE}


def show_group(index: IndexSnapshot, batch: str, group: str) -> dict[str, Any]:
    """Return a group's samples, best first. Of a very large group, only the best are returned."""
    sql = f"""
        SELECT {PLACE_COLUMNS}, rewards_differ, count(*) OVER () AS size, avg(reward) OVER () AS mean
        FROM samples WHERE batch = $batch AND group_id = $group
        ORDER BY reward DESC NULLS LAST, position LIMIT {_MOST_SAMPLES}
    """
    if not (rows := index.rows(sql, {"group": group}, batch=batch)):
        raise NotFound(f"{batch} has no group {group}")
    return {
        "id": group,
        "size": rows[0]["size"],
        "mean": rows[0]["mean"],
        "differ": rows[0]["rewards_differ"],
        "samples": with_conversations(index, rows, whole=False),
    }
