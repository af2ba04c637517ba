"""A source's checked rows in an SQLite file, from which any row is read by its number."""

import sqlite3
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from infra.errors import RunError
from infra.messages.types import Row
from infra.messages.values import pack, unpack
from infra.settings.agents import AGENT_COLUMN
from producers.index import cache

_ROWS_PER_WRITE = 1024
_BYTES_PER_WRITE = 4 * 2**20
# The prompt has a column of its own, before the rest, so that a pass over the prompts reads no tests.
_SCHEMA = """
    PRAGMA page_size = 16384;
    PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF;
    CREATE TABLE rows (number INTEGER PRIMARY KEY, line INTEGER, prompt BLOB, rest BLOB);
    CREATE TABLE summary (content BLOB);
"""


class RowKind(NamedTuple):
    """A combination of `data_source` and agent that some of a source's rows have."""

    data_source: str | None
    agent: str
    first: int
    """The number of the first such row."""
    rows: int


class RowIndex:
    """The rows of one source, numbered from 0. It holds four bytes of memory for each."""

    def __init__(self, database: sqlite3.Connection, version: str, path: Path | None = None) -> None:
        self.version = version
        """A digest of all that the rows depend on."""
        self.path = path
        """The index's file in the cache, or None if the index is temporary."""
        self._database = database
        weakref.finalize(self, database.close)
        [[summary]] = database.execute("SELECT content FROM summary")
        self._place_prefix, kinds, kind_numbers = unpack(summary)
        self.kind_numbers = np.frombuffer(kind_numbers, np.uint32)
        """For each row, its index in `kinds`."""
        counts = np.bincount(self.kind_numbers).tolist()
        self.kinds = [
            RowKind(name, agent, first, rows) for (name, agent, first), rows in zip(kinds, counts, strict=True)
        ]
        """The kinds of rows, in the order in which they first appear."""

    @classmethod
    def open(cls, path: Path, version: str) -> "RowIndex":
        """Open an index in the cache. Raises OSError, sqlite3.Error or ValueError if it is missing or damaged."""
        held = cache.hold(path)
        try:
            database = sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True, check_same_thread=False)
            index = cls(database, version, path)
        except BaseException:
            held.close()
            raise
        weakref.finalize(index, held.close)
        return index

    def __len__(self) -> int:
        return len(self.kind_numbers)

    def row(self, number: int) -> Row:
        [(prompt, rest)] = self._select("prompt, rest", number, number + 1)
        ground_truth, data_source, extra = unpack(rest)
        return Row(prompt=unpack(prompt), ground_truth=ground_truth, data_source=data_source, extra=extra)

    def place(self, number: int) -> str:
        """Return where a row is in its source, such as "train.csv, line 7"."""
        [(line,)] = self._select("line", number, number + 1)
        return f"{self._place_prefix} {line}"

    def packed_prompts(self, numbers: range) -> Iterator[tuple[int, bytes]]:
        """Yield the number and the packed prompt of each of these rows."""
        return self._select("number, prompt", numbers.start, numbers.stop)

    def _select(self, columns: str, start: int, stop: int) -> Iterator[Any]:
        try:
            yield from self._database.execute(
                f"SELECT {columns} FROM rows WHERE number >= ? AND number < ?", (start, stop)
            )
        except sqlite3.Error as error:
            raise RunError(
                f"the data's index {self.path} cannot be read: {error}. Delete it, and start again"
            ) from error


def write_index(
    database: sqlite3.Connection, rows: Iterable[tuple[str, Row]], on_written: Callable[[int], None]
) -> None:
    """Fill an empty database with rows and their places. `on_written` gets the number of rows so far, now and then."""
    database.executescript(_SCHEMA)
    kinds: dict[tuple[str | None, str], tuple[int, int]] = {}
    kind_numbers = array("I")
    records: list[tuple[int, str, bytes, bytes]] = []
    prefix, size = "", 0
    for number, (place, row) in enumerate(rows):
        kind = row.data_source, str(row.extra.get(AGENT_COLUMN) or "")
        kind_numbers.append(kinds.setdefault(kind, (len(kinds), number))[0])
        prefix, _, line = place.rpartition(" ")
        prompt, rest = pack(row.prompt), pack([row.ground_truth, row.data_source, row.extra])
        records.append((number, line, prompt, rest))
        size += len(prompt) + len(rest)
        if len(records) == _ROWS_PER_WRITE or size >= _BYTES_PER_WRITE:
            database.executemany("INSERT INTO rows VALUES (?, ?, ?, ?)", records)
            records, size = [], 0
            on_written(number + 1)
    database.executemany("INSERT INTO rows VALUES (?, ?, ?, ?)", records)
    summary = [prefix, [[*kind, first] for kind, (_, first) in kinds.items()], kind_numbers.tobytes()]
    database.execute("INSERT INTO summary VALUES (?)", [pack(summary)])
    database.commit()
