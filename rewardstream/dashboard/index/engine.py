"""The query engine: DuckDB in this process, with a limit on its memory, and with access to the index alone."""

import os
import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import duckdb

from infra.errors import RunError
from rewardstream.dashboard.index.tables import as_stored

_MEMORY = "256MB"  # A query that needs more uses temporary files.
_MOST_THREADS = 4
_QUERIES_AT_ONCE = 2
_PARAMETER = re.compile(r"\$(\w+)")


class QueryEngine:
    """A runner of SQL queries on the index files in `cache`. Any thread may call it."""

    def __init__(self, cache: Path, scratch: Path) -> None:
        self._database = duckdb.connect(
            config={
                # Parquet is built in. DuckDB would otherwise download other extensions when a query mentions them.
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "memory_limit": _MEMORY,
                "temp_directory": str(scratch / "queries"),
                "threads": min(os.cpu_count() or 1, _MOST_THREADS),
                "preserve_insertion_order": False,
            }
        )
        self._database.execute("SET enable_external_file_cache = false")
        self._database.execute("SET GLOBAL parquet_metadata_cache = true")  # The index's files never change.
        self._database.execute("SET allowed_directories = ?", [[str(cache.absolute())]])
        self._database.execute("SET enable_external_access = false")
        self._slots = threading.Semaphore(_QUERIES_AT_ONCE)

    def rows(self, sql: str, values: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Return a query's rows. `values` has a value for each `$name` in the query, and may have others."""
        used = {name: values[name] for name in _PARAMETER.findall(sql)}
        used |= {name: as_stored(value) for name, value in used.items() if isinstance(value, str)}
        try:
            with self._slots, self._database.cursor() as cursor:
                columns = [column[0] for column in cursor.execute(sql, used).description]
                return [dict(zip(columns, row, strict=True)) for row in cursor.fetchall()]
        except (duckdb.OperationalError, duckdb.DataError, duckdb.InvalidInputException) as error:
            raise RunError(f"the index cannot answer: {str(error).splitlines()[0]}") from error
