"""A run's failures, counted by cause."""

from typing import Any

from rewardstream.dashboard.index.snapshot import IndexSnapshot
from rewardstream.dashboard.stored.samples import StoredSample
from rewardstream.dashboard.stored.shadow import ShadowScore, read_shadow_score

_MOST_CAUSES = 100

_OF_SAMPLES = f"""
    SELECT cause, outcome, NULL AS pool, count(*) AS count, min(step) AS first, max(step) AS last,
        count(DISTINCT hash(error)) AS wordings, arg_max(batch, step) AS last_batch,
        arg_min({{'batch': batch, 'in_archive': in_archive, 'in_failures': in_failures}}, step * 2 ** 24 + position)
            AS example
    FROM samples WHERE cause IS NOT NULL GROUP BY cause, outcome ORDER BY count DESC, cause LIMIT {_MOST_CAUSES}
"""
_OF_SHADOW_POOLS = f"""
    SELECT cause, outcome, pool, count(*) AS count, min(step) AS first, max(step) AS last,
        count(DISTINCT hash(error)) AS wordings, min(in_shadow) AS example
    FROM shadow WHERE cause IS NOT NULL GROUP BY cause, outcome, pool ORDER BY count DESC, cause LIMIT {_MOST_CAUSES}
"""


def list_failures(index: IndexSnapshot) -> list[dict[str, Any]]:
    """Return the most frequent causes, each with its first example, which stays the same while the run goes on."""
    causes = []
    for cause in index.rows(_OF_SAMPLES):
        sample = index.sample(cause["example"], ())
        causes.append(cause | {"example": _example(sample, sample.score.error, cause["example"]["batch"])})
    for cause in index.rows(_OF_SHADOW_POOLS):
        score = read_shadow_score(index.output.shadow, cause["example"])
        causes.append(cause | {"example": _example(score, score.error, None)})
    return causes


def causes_in(index: IndexSnapshot, batch: str) -> list[str]:
    """Return the causes for which samples of one batch have failed."""
    sql = "SELECT DISTINCT cause FROM samples WHERE batch = $batch AND outcome = 'failed'"
    return [row["cause"] for row in index.rows(sql, batch=batch)]


def _example(failed: StoredSample | ShadowScore, error: str | None, batch: str | None) -> dict[str, Any]:
    return {"id": failed.id, "batch": batch, "error": error, "traceback": failed.traceback}
