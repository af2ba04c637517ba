"""Tells whether a source of data has changed, without reading a large one."""

import time
from pathlib import Path
from typing import Any, NamedTuple

from infra.settings.schema import Source
from producers.data.tables import load_hub

SMALL_BYTES = 2**20
"""A source below this size is read at every start, which takes a fraction of a second."""

_FINE_TICK_SECONDS = 0.05
_COARSE_TICK_SECONDS = 2.0


class SourceVersion(NamedTuple):
    """The state of a source's files."""

    state: Any
    """A value that changes whenever the source's content does."""
    is_large: bool


def version_of(source: Source) -> SourceVersion:
    if source.file is None:
        table = load_hub(source)
        paths = [Path(each["filename"]) for each in table.cache_files]
        state = [table._fingerprint, *map(_state_of, paths)]
        return SourceVersion(state, sum(path.stat().st_size for path in paths) >= SMALL_BYTES)
    try:
        if source.file.is_file() and source.file.stat().st_size >= SMALL_BYTES:
            return SourceVersion(_state_of(source.file), is_large=True)
        return SourceVersion(source.file.is_file() and source.file.read_bytes(), is_large=False)
    except OSError:  # Reading the rows reports the cause.
        return SourceVersion(None, is_large=False)


def _state_of(path: Path) -> list[Any]:
    """Return a file's size and times. A program can set the time of modification, but not the time of change.

    Two writes within one tick of the file system's clock get the same times. So this waits for the tick of the last
    write to end, and any write after the caller has begun to read then gives another state.
    """
    stat = path.stat()
    tick = _FINE_TICK_SECONDS if stat.st_ctime_ns % 10**9 else _COARSE_TICK_SECONDS
    time.sleep(min(tick, max(0.0, stat.st_ctime + tick - time.time())))
    return [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
