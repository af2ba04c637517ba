"""What a run has: its batches, and the values that its samples can be filtered by."""

from typing import Any

from rewardstream.dashboard.index.snapshot import IndexSnapshot

_MOST_CHOICES = 200


def count_failures(index: IndexSnapshot) -> dict[str, Any]:
    """Return what the page's header needs: the numbers of failures, and the names of the shadow pools."""
    sql = """
        SELECT (SELECT count(*) FROM samples WHERE outcome = 'failed' OR outcome = 'unreadable') AS failed,
            (SELECT count(*) FROM shadow WHERE outcome = 'failed' OR outcome = 'unreadable') AS shadow_failed,
            (SELECT coalesce(list(pool ORDER BY pool), []) FROM (SELECT DISTINCT pool FROM shadow WHERE pool <> ''))
                AS pools
    """
    [counts] = index.rows(sql)
    return dict(counts)


def list_batches(index: IndexSnapshot) -> list[dict[str, Any]]:
    return [{"name": batch.name, "kind": batch.kind, "step": batch.step} for batch in index.batches.values()]


def list_choices(index: IndexSnapshot) -> dict[str, Any]:
    """Return each batch's number of samples, and the data sources, stop reasons, rewards and metrics that occur."""

    def most_frequent(column: str) -> list[str]:
        sql = f"""
            SELECT name FROM (SELECT {column} AS name FROM samples) WHERE name IS NOT NULL
            GROUP BY name ORDER BY count(*) DESC, name LIMIT {_MOST_CHOICES}
        """
        return sorted(row["name"] for row in index.rows(sql))

    sizes = {
        row["batch"]: row["size"] for row in index.rows("SELECT batch, count(*) AS size FROM samples GROUP BY ALL")
    }
    return {
        "batches": [batch | {"size": sizes.get(batch["name"], 0)} for batch in list_batches(index)],
        "sources": most_frequent("source"),
        "stops": most_frequent("stop"),
        "numbers": most_frequent("unnest(map_keys(numbers))"),
    }
