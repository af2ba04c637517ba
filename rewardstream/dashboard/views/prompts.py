"""The history of one prompt: each batch that has answered it."""

from typing import Any

from rewardstream.dashboard.index.snapshot import IndexSnapshot
from rewardstream.dashboard.views.conversations import PLACE_COLUMNS, with_conversations

_MOST_SHOWN = 12


def show_prompt(index: IndexSnapshot, key: str) -> dict[str, Any]:
    """Return the rewards of each batch, and for some batches, spread evenly, the sample with the median reward."""
    sql = f"""
        SELECT {PLACE_COLUMNS}, group_id AS "group", count(*) OVER own AS count, avg(reward) OVER own AS mean,
            min(reward) OVER own AS lowest, max(reward) OVER own AS highest, avg(tokens) OVER own AS tokens
        FROM samples WHERE prompt_key = $key WINDOW own AS (PARTITION BY batch)
        QUALIFY row_number() OVER (PARTITION BY batch ORDER BY reward DESC NULLS LAST, position)
            = greatest(1, (count(reward) OVER own + 1) // 2)
        ORDER BY step, batch
    """
    visits = index.rows(sql, {"key": key})
    places = {round(n * (len(visits) - 1) / (_MOST_SHOWN - 1)) for n in range(_MOST_SHOWN)} if visits else set()
    shown = with_conversations(index, [visits[place] for place in sorted(places)], whole=False)
    return {"visits": visits, "samples": shown}
