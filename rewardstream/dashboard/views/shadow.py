"""A shadow pool's rewards beside the real rewards of the same samples."""

from typing import Any

from rewardstream.dashboard.index.snapshot import IndexSnapshot

_CELLS = 24

# Sums of squares of larger rewards would overflow.
_PAIRS = "(FROM shadow WHERE abs(reward) < 1e100 AND abs(real_reward) < 1e100)"
_CORRELATION = """
    CASE WHEN min(reward) < max(reward) AND min(real_reward) < max(real_reward) THEN corr(reward, real_reward) END
"""


def pool_totals(index: IndexSnapshot) -> dict[str, dict[str, Any]]:
    """Return, for each pool, the statistics of the samples that have both rewards."""
    sql = f"""
        SELECT pool, count(*) AS count, {_CORRELATION} AS correlation,
            avg(real_reward) AS real_mean, coalesce(nullif(stddev_pop(real_reward), 0), 1) AS real_deviation,
            avg(reward) AS shadow_mean, coalesce(nullif(stddev_pop(reward), 0), 1) AS shadow_deviation,
            min(real_reward) AS real_lowest, max(real_reward) - min(real_reward) AS real_range,
            min(reward) AS shadow_lowest, max(reward) - min(reward) AS shadow_range
        FROM {_PAIRS} GROUP BY pool
    """
    return {row["pool"]: row for row in index.rows(sql)}


def scales(index: IndexSnapshot, pool: str) -> dict[str, float]:
    """Return the means and standard deviations with which the two rewards are standardised."""
    totals = index.remembered(pool_totals).get(pool, {})
    neutral = {"real_mean": 0.0, "real_deviation": 1.0, "shadow_mean": 0.0, "shadow_deviation": 1.0}
    return {name: totals.get(name, value) for name, value in neutral.items()}


def show_pool(index: IndexSnapshot, pool: str) -> dict[str, Any]:
    """Return both standardised rewards by step, and the cells of a grid in which the samples lie by their rewards."""
    if not (totals := index.remembered(pool_totals).get(pool)):
        return {"count": 0, "correlation": None, "steps": [], "cells": []}
    by_step = f"""
        SELECT step, (avg(real_reward) - $real_mean) / $real_deviation AS real,
            (avg(reward) - $shadow_mean) / $shadow_deviation AS shadow, {_CORRELATION} AS correlation
        FROM {_PAIRS} WHERE pool = $pool GROUP BY step ORDER BY step
    """
    cells = f"""
        SELECT count(*) AS count, avg(real_reward) AS real, avg(reward) AS shadow,
            min(real_reward) AS min, max(real_reward) AS max, min(reward) AS min_shadow, max(reward) AS max_shadow,
            CASE WHEN count(*) = 1 THEN any_value(id) END AS id
        FROM {_PAIRS} WHERE pool = $pool
        GROUP BY round({_CELLS} * (real_reward - $real_lowest) / nullif($real_range, 0)),
            round({_CELLS} * (reward - $shadow_lowest) / nullif($shadow_range, 0))
        ORDER BY real, shadow
    """
    return totals | {"steps": index.rows(by_step, totals), "cells": index.rows(cells, totals)}
