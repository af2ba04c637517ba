"""Finds a source's index in the cache, or reads the source and writes its index."""

import contextlib
import logging
import os
import sqlite3
import tempfile
from collections.abc import Callable
from pathlib import Path

from infra.errors import InputError
from infra.settings.schema import Columns, Source
from producers.data.dataset import rows_of
from producers.data.position import ReadPosition
from producers.index import cache
from producers.index.row_index import RowIndex, write_index
from producers.index.versions import version_of

log = logging.getLogger(__name__)

OnProgress = Callable[[str, float], None]
"""A function that gets the description of some long work, and the share of it that is done. The last share is 1."""


def index_of(source: Source, columns: Columns, on_progress: OnProgress, *, needs_ground_truth: bool) -> RowIndex:
    """Return the index of a source's rows. Raises InputError for the first bad row."""
    own_columns = source.columns.over(columns).model_dump()
    name = cache.digest(source.location, source.data_source, own_columns, needs_ground_truth)
    state, is_large = version_of(source)
    version = f"{name}-{cache.digest(state, cache.code_version())}"
    title = f"reading {source.short_location}"

    def write(database: sqlite3.Connection, folder: Path | str) -> None:
        position = ReadPosition()
        rows = rows_of(source, columns, position, needs_ground_truth=needs_ground_truth)
        try:
            write_index(
                database, rows, lambda count: on_progress(f"{title}, {count:,} rows", min(position.share(), 0.99))
            )
        except sqlite3.OperationalError as error:
            raise InputError(
                f"cannot write the index of {source.location} in {folder}: {error}. It needs about as much space as "
                "the rows have uncompressed. Free some space, or name another folder in HF_ASSETS_CACHE"
            ) from error
        finally:
            on_progress(title, 1)

    if is_large:
        path = cache.cache_folder() / f"{version}.index"
        with contextlib.suppress(OSError, sqlite3.Error, TypeError, ValueError):
            return RowIndex.open(path, version)
        if _is_writable(path.parent):
            cache.delete_unused(replaced_prefix=name)
            with cache.writing(path) as draft:
                uri = f"{draft.absolute().as_uri()}?nolock=1"
                with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
                    write(database, path.parent)
            return RowIndex.open(path, version)
        log.warning("%s is not writable, so the data is read at every start. Set HF_ASSETS_CACHE", path.parent)
    temporary = sqlite3.connect("", check_same_thread=False)  # SQLite keeps it in a file that has no name.
    write(temporary, tempfile.gettempdir())
    return RowIndex(temporary, version)


def _is_writable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)
