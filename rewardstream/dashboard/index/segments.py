"""Dividing a run's files among the index's files, which are called segments, and writing a segment."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from infra.output import atomically
from rewardstream.dashboard.index import tables
from rewardstream.dashboard.index.summary import add_up, summarize, write_summary
from rewardstream.dashboard.stored.batches import StoredBatch
from rewardstream.dashboard.stored.shadow import ShadowPart

_SEGMENT_BATCHES, _SEGMENT_BYTES = 32, 2**27
_CHUNK_ROWS, _CHUNK_CHARACTERS = 2**15, 2**22  # The writer holds one chunk, and so does each thread of a query.


@dataclass(frozen=True)
class Segment:
    """One file of the index, with the batches or the parts of `shadow.jsonl` whose rows it holds."""

    table: str
    run_id: str = ""
    sources: tuple[StoredBatch | ShadowPart, ...] = ()

    @cached_property
    def name(self) -> str:
        digest = hashlib.sha256(ascii((tables.FORMAT, self.run_id, self.sources)).encode()).hexdigest()
        return f"{self.table}-{digest[:24]}.parquet"

    @property
    def size(self) -> int:
        """The bytes of the run's files that the segment covers."""
        return sum(source.size for source in self.sources)

    def write(self, folder: Path) -> None:
        schema = tables.SAMPLES if self.table == "samples" else tables.SHADOW
        # A text's least and greatest value would be no help to a search, and would make the file slow to open.
        options = {"compression": "zstd", "write_statistics": ["batch", "kind", "step", "outcome", "pool", "id"]}
        with atomically(folder / self.name) as draft, pq.ParquetWriter(draft, schema, **options) as writer:
            summaries = []
            for chunk in self._chunks():
                columns = [
                    _array(values, field) for values, field in zip(zip(*chunk, strict=True), schema, strict=True)
                ]
                writer.write_batch(rows := pa.RecordBatch.from_arrays(columns, schema=schema))
                summaries.append(summarize(rows))
            write_summary(writer, add_up(summaries))

    def _chunks(self) -> Iterator[list[tables.TableRow]]:
        chunk, characters = [], 0
        for source in self.sources:
            for row in tables.sample_rows(source) if isinstance(source, StoredBatch) else tables.shadow_rows(source):
                chunk.append(row)
                characters += len(row[-1] or "") + len(row[-2] or "")
                if len(chunk) == _CHUNK_ROWS or characters > _CHUNK_CHARACTERS:
                    yield chunk
                    chunk, characters = [], 0
        if chunk:
            yield chunk


EMPTY_SEGMENTS = (Segment("samples"), Segment("shadow"))
"""The segments that give the tables their columns while a run has no rows."""


def plan_segments(run_id: str, batches: Sequence[StoredBatch], parts: Sequence[ShadowPart]) -> list[Segment]:
    """Return the segments that cover these files, oldest first.

    Batches in a row share a segment, since a query opens every segment. The newest batches have one each until they
    are enough to fill a segment. So as a run grows, the earlier segments stay, and no batch is read more than twice.
    """
    segments = [Segment("shadow", run_id, (part,)) for part in parts]
    for _, same_kind in groupby(batches, lambda batch: batch.kind):
        filling: list[StoredBatch] = []
        size = 0
        for batch in same_kind:
            filling.append(batch)
            size += batch.size
            if len(filling) == _SEGMENT_BATCHES or size >= _SEGMENT_BYTES:
                segments.append(Segment("samples", run_id, tuple(filling)))
                filling, size = [], 0
        segments += [Segment("samples", run_id, (batch,)) for batch in filling]
    return segments


def _array(values: Sequence[object], field: pa.Field) -> pa.Array:
    if field.type == pa.string():
        values = [tables.as_stored(value) if isinstance(value, str) else value for value in values]
    return pa.array(values, field.type)
