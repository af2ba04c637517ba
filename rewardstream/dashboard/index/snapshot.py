"""What a view reads: the index as it was at one moment, and the run's files that it points to."""

import hashlib
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from infra.errors import ReportedError
from infra.messages.large_values import FIELDS
from infra.output import OutputFolder
from rewardstream.dashboard.index.engine import QueryEngine
from rewardstream.dashboard.index.segments import EMPTY_SEGMENTS, Segment
from rewardstream.dashboard.index.summary import Summary, add_up, read_summary
from rewardstream.dashboard.stored.batches import StoredBatch
from rewardstream.dashboard.stored.samples import Place, StoredSample, read_sample

T = TypeVar("T")

_TABLES = """
    WITH samples AS NOT MATERIALIZED (FROM read_parquet($samples_files, hive_partitioning = false)),
        shadow AS NOT MATERIALIZED (FROM read_parquet($shadow_files, hive_partitioning = false))
"""


class NotFound(ReportedError):
    """The error for an address of something that the run does not have."""


def with_ids(ids: Sequence[str]) -> tuple[str, dict[str, str]]:
    """Return a condition on the column `id`, and its values. In this form, the engine can skip most files."""
    values = {f"id{place}": each for place, each in enumerate(ids)}
    return f"id IN ({', '.join(f'${name}' for name in values) or 'NULL'})", values


class IndexSnapshot:
    """A set of finished segments, with the tables `samples` and `shadow` that they form."""

    def __init__(self, output: OutputFolder, engine: QueryEngine, folder: Path, segments: Sequence[Segment]) -> None:
        self.output, self._engine, self._folder, self._segments = output, engine, folder, segments
        self.version = hashlib.sha256("".join(segment.name for segment in segments).encode()).hexdigest()[:16]
        sources = (source for segment in segments for source in segment.sources)
        self.batches = {source.name: source for source in sources if isinstance(source, StoredBatch)}
        self._remembered: dict[Callable[[IndexSnapshot], Any], Any] = {}
        self._locks: dict[Callable[[IndexSnapshot], Any], threading.Lock] = {}

    def rows(self, sql: str, values: Mapping[str, Any] | None = None, *, batch: str | None = None) -> list[Any]:
        """Run a query. With a `batch`, the table `samples` may lack the other batches, and `$batch` is its name."""
        files: dict[str, list[str]] = {"samples_files": [], "shadow_files": []}
        stored = self.batches.get(batch or "")
        for segment in (*EMPTY_SEGMENTS, *self._segments):
            if batch is None or segment.table == "shadow" or not segment.sources or stored in segment.sources:
                files[f"{segment.table}_files"].append(str(self._folder / segment.name))
        return self._engine.rows(f"{_TABLES} FROM ({sql})", {**(values or {}), **files, "batch": batch})

    def summary(self, table: str) -> Summary:
        return add_up(read_summary(self._folder / each.name) for each in self._segments if each.table == table)

    def batch(self, name: str) -> StoredBatch:
        if name not in self.batches:
            raise NotFound(f"the run has no samples of {name}")
        return self.batches[name]

    def sample(self, row: Mapping[str, Any], whole_fields: Collection[str] = FIELDS) -> StoredSample:
        """Read the sample of a row that has the columns `batch`, `in_archive` and `in_failures`."""
        return read_sample(self.batches[row["batch"]], Place(row["in_archive"], row["in_failures"]), whole_fields)

    def remembered(self, compute: Callable[["IndexSnapshot"], T]) -> T:
        """Return `compute(self)`, which is computed once for this snapshot."""
        with self._locks.setdefault(compute, threading.Lock()):
            if compute not in self._remembered:
                self._remembered[compute] = compute(self)
        result: T = self._remembered[compute]
        return result
