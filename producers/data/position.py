"""How far a reader of rows has come, for a progress bar."""

import os
from collections.abc import Callable
from typing import TextIO


class ReadPosition:
    """The share of a source that has been read. A reader sets `share`, and its caller asks between two rows."""

    def __init__(self) -> None:
        self.share: Callable[[], float] = lambda: 0.0

    def follow(self, file: TextIO) -> None:
        """Take the share from the position in a text file."""
        size = max(1, os.fstat(file.fileno()).st_size)
        self.share = lambda: 1.0 if file.closed else file.buffer.tell() / size
