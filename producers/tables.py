"""Reading the records of a file or a hub data set, each with its place for error messages."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from infra.errors import InputError
from infra.messages.values import MAX_BYTES, TOO_DEEP, TOO_LARGE
from infra.settings.schema import Source
from producers.delimited import read_delimited

Records = Iterator[tuple[str, dict[str, Any]]]

_WHITESPACE = re.compile(r"\s*")


def read_source(source: Source, columns: Collection[str]) -> Records:
    return read_file(source.file, columns) if source.file else _read_hub(source)


def read_file(path: Path, columns: Collection[str]) -> Records:
    """One of `columns` must be in the header of a CSV file, which is how the header is found."""
    readers: dict[str, Callable[[Path], Iterator[tuple[str, Any]]]] = {
        ".jsonl": _read_json_lines,
        ".ndjson": _read_json_lines,
        ".json": _read_json,
        ".parquet": _read_parquet,
        ".csv": lambda path: read_delimited(path, _lines(path), columns),
        ".tsv": lambda path: read_delimited(path, _lines(path), columns),
    }
    if not path.is_file():
        raise InputError(f"{path} is a folder: name its files" if path.is_dir() else f"there is no file {path}")
    if path.suffix.lower() not in readers:
        raise InputError(f"{path}: cannot tell the format. The name must end in one of {', '.join(readers)}")
    try:
        for place, record in readers[path.suffix.lower()](path):
            if not isinstance(record, dict):
                raise InputError(f'{place}: expected an object, such as {{"prompt": "…"}}, not {record!r:.40}')
            yield place, record
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text, near {error.object[error.start :][:20]!r}. Save it as UTF-8"
        ) from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error


def _lines(path: Path) -> Iterator[str]:
    """Lines with their endings. One past the limit is refused before the rest of it is read."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_BYTES + 1), ""), 1):
            if len(line) > MAX_BYTES:
                raise InputError(f"{path}, line {number} {TOO_LARGE}")
            yield line


def _read_json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(_lines(path), 1):
        # Files that were joined with `cat` have a byte order mark on later lines too.
        if line := line.removeprefix("\ufeff").strip():
            place = f"{path}, line {number}"
            try:
                yield place, _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                advice = ". A file with one JSON array or indented objects must end in .json" * (
                    line in ("[", "{", "[{")
                )
                raise InputError(f"{place}{_json_problem(error)}{advice}") from error


def _read_json(path: Path) -> Iterator[tuple[str, Any]]:
    """An array of objects, or objects one after another, as `datasets` writes them under this extension."""
    text, at, number = path.read_text(encoding="utf-8-sig"), 0, 0
    while (space := _WHITESPACE.match(text, at)) and space.end() < len(text):
        try:
            value, at = _DECODER.raw_decode(text, space.end())
        except (ValueError, RecursionError) as error:
            line = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
            raise InputError(f"{path}{line}{_json_problem(error)}") from error
        for record in value if isinstance(value, list) else [value]:
            number += 1
            yield f"{path}, row {number}", record


def _json_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f", column {error.colno}: not valid JSON: {error.msg}"
    return f" {TOO_DEEP}" if isinstance(error, RecursionError) else f": {error}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"the key {key!r:.80} is repeated")
        record[key] = value
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _read_parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=256)
        records = (record for batch in batches for record in batch.to_pylist(maps_as_pydicts="strict"))
        for number, record in enumerate(records, 1):
            yield f"{path}, row {number}", record
    except (pyarrow.ArrowException, KeyError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from error


def _read_hub(source: Source) -> Records:
    import datasets

    datasets.disable_progress_bars()
    try:
        table = datasets.load_dataset(source.hub, source.name, split=source.split)
    except Exception as error:  # its errors have no common base
        raise InputError(f"cannot load the data set {source.hub}: {error}") from error
    for number, record in enumerate(table, 1):
        yield f"{source.hub} ({source.split}), row {number}", record
