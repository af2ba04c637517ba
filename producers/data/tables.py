"""Reads the raw rows of a file or a hub data set. Each comes with its place, for error messages."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from infra.errors import InputError
from infra.messages.values import MAX_BYTES, TOO_LARGE
from infra.settings.schema import Source
from producers.data.delimited import read_delimited
from producers.data.json_records import read_json, read_json_lines
from producers.data.position import ReadPosition

RawRows = Iterator[tuple[str, dict[str, Any]]]
"""Pairs of a place, such as "train.csv, line 7", and a row's values by column."""


def read_source(source: Source, columns: Collection[str], source_column: str, position: ReadPosition) -> RawRows:
    return read_file(source.file, columns, source_column, position) if source.file else _read_hub(source, position)


def read_file(
    path: Path, columns: Collection[str], source_column: str = "data_source", position: ReadPosition | None = None
) -> RawRows:
    """Yield the rows of a file, in the format of its extension. `read_delimited` describes the two kinds of column."""
    at = position or ReadPosition()
    readers: dict[str, Callable[[Path], Iterator[tuple[str, Any]]]] = {
        ".jsonl": lambda path: read_json_lines(path, _lines(path, at)),
        ".ndjson": lambda path: read_json_lines(path, _lines(path, at)),
        ".json": lambda path: read_json(path, at),
        ".parquet": lambda path: _read_parquet(path, at),
        ".csv": lambda path: read_delimited(path, _lines(path, at), columns, source_column),
        ".tsv": lambda path: read_delimited(path, _lines(path, at), columns, source_column),
    }
    if not path.exists():
        raise InputError(f"there is no file {path}")
    if not path.is_file():
        problem = "is a folder: name its files" if path.is_dir() else "is a pipe or a device: save its rows to a file"
        raise InputError(f"{path} {problem}")
    if path.suffix.lower() not in readers:
        raise InputError(f"{path}: cannot tell the format. The name must end in one of {', '.join(readers)}")
    try:
        for place, row in readers[path.suffix.lower()](path):
            if not isinstance(row, dict):
                raise InputError(f'{place}: expected an object, such as {{"prompt": "…"}}, not {row!r:.40}')
            yield place, row
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text, near {error.object[error.start :][:20]!r}. Save it as UTF-8"
        ) from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error


def _lines(path: Path, position: ReadPosition) -> Iterator[str]:
    """Yield a file's lines with their endings. A line over the limit is refused before the rest of it is read."""
    with path.open(encoding="utf-8", newline="") as file:
        position.follow(file)
        for number, line in enumerate(iter(lambda: file.readline(MAX_BYTES + 1), ""), 1):
            if len(line) > MAX_BYTES:
                raise InputError(f"{path}, line {number} {TOO_LARGE}")
            yield line.removeprefix("\ufeff")  # Files that were joined with `cat` each have a byte order mark.


def _read_parquet(path: Path, position: ReadPosition) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)  # Or a row group is read whole.
        if repeated := [name for name, count in Counter(file.schema_arrow.names).items() if count > 1]:
            raise InputError(f"{path}: the column {repeated[0]!r} is repeated")
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        batches = file.iter_batches(batch_size=_rows_per_batch(row_bytes))
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
        position.share = lambda: number / file.metadata.num_rows
        for number, row in enumerate(rows, 1):
            yield f"{path}, row {number}", row
    except (pyarrow.ArrowException, KeyError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from error


def load_hub(source: Source) -> Any:
    """Return a source's `datasets.Dataset`, whose rows stay on the disk."""
    import datasets

    datasets.disable_progress_bars()
    try:
        return datasets.load_dataset(source.hub, source.name, split=source.split)
    except Exception as error:  # The errors of `datasets` have no common base class.
        raise InputError(f"cannot load the data set {source.hub}: {error}") from error


def _read_hub(source: Source, position: ReadPosition) -> RawRows:
    table = load_hub(source)
    batches = table.iter(_rows_per_batch(table.data.nbytes // max(len(table), 1)))
    rows = (dict(zip(batch, values, strict=True)) for batch in batches for values in zip(*batch.values(), strict=True))
    position.share = lambda: number / len(table)
    for number, row in enumerate(rows, 1):
        yield f"{source.hub} ({source.split}), row {number}", row


def _rows_per_batch(row_bytes: int) -> int:
    return min(256, 1 + MAX_BYTES // (row_bytes + 1))
