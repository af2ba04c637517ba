"""A segment's summary, kept in its file's footer. The page asks for these facts often, so they need no scan."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter

Summary = dict[str, Counter[str]]
"""For some columns, how often each of their values occurs. Of the column `numbers`, the keys are counted."""

_COUNTED_COLUMNS = ("batch", "source", "stop", "outcome", "pool", "numbers")
_MOST_VALUES = 200  # Rewards may return metrics under ever new keys.
_SUMMARY = TypeAdapter(Summary)


def summarize(rows: pa.RecordBatch) -> Summary:
    columns = {
        name: rows[name].keys if name == "numbers" else rows[name]
        for name in _COUNTED_COLUMNS
        if name in rows.schema.names
    }
    return {name: Counter(values.drop_null().to_pylist()) for name, values in columns.items()}


def add_up(summaries: Iterable[Summary]) -> Summary:
    total: Summary = {name: Counter() for name in _COUNTED_COLUMNS}
    for summary in summaries:
        for name, counts in summary.items():
            total[name].update(counts)
    return total


def most_frequent(counts: Counter[str]) -> dict[str, int]:
    return dict(counts.most_common(_MOST_VALUES))


def write_summary(writer: pq.ParquetWriter, summary: Summary) -> None:
    limited = {name: Counter(most_frequent(counts)) for name, counts in summary.items()}
    writer.add_key_value_metadata({"summary": _SUMMARY.dump_json(limited)})


def read_summary(path: Path) -> Summary:
    return _SUMMARY.validate_json(pq.read_metadata(path).metadata[b"summary"])
