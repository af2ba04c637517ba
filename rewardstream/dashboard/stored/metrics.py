"""Following `metrics.jsonl` without holding its lines."""

import codecs
import os
import threading
from typing import Any, NamedTuple

from infra.errors import InputError
from infra.output import OutputFolder
from rewardstream.dashboard.stored.samples import lines_with_offsets, parse_json, unreadable_line
from trainer.checkpoints.run_record import recorded_id

_PAGE_BYTES = 2**22


class MetricsPosition(NamedTuple):
    """How far the file has been read."""

    file: str
    """What identifies the file. It changes with `--fresh` and with a rewind, after which the file is read again."""
    offset: int
    latest: dict[str, Any]
    """The latest value of each metric."""


class MetricsTail:
    """A reader that keeps up with the end of `metrics.jsonl`."""

    def __init__(self, output: OutputFolder) -> None:
        self._output = output
        self._position = MetricsPosition("", 0, {})
        self._lock = threading.Lock()

    def catch_up(self) -> MetricsPosition:
        """Read the lines that have been added. Raises InputError for a damaged line."""
        path = self._output.metrics
        with self._lock:
            try:
                file = path.open("rb")
            except FileNotFoundError:
                return MetricsPosition("", 0, {})
            with file:
                status, (identity, end, latest) = os.fstat(file.fileno()), self._position
                if (now := f"{recorded_id(self._output)}-{status.st_ino}") != identity or status.st_size < end:
                    end, latest = 0, {}
                file.seek(end)
                latest = dict(latest)
                for offset, line in lines_with_offsets(file):
                    if line.endswith(b"\n"):
                        try:
                            latest.update(parse_json(line))
                        except (TypeError, ValueError) as error:
                            raise InputError(unreadable_line(str(path), offset, error)) from error
                        end = offset + len(line)
            self._position = MetricsPosition(now, end, latest)
            return self._position

    def page(self, offset: int) -> bytes:
        """Return the next few megabytes of whole lines from `offset` on."""
        with self._output.metrics.open("rb") as file:
            file.seek(offset)
            data = file.read(_PAGE_BYTES) + file.readline()
        # A browser would drop a byte order mark, and then miscount the bytes that it has read.
        return data[: data.rfind(b"\n") + 1].replace(codecs.BOM_UTF8, b"   ")
