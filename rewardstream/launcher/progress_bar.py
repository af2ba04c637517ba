"""Shows the progress of long work at the start of a command: as a bar in a terminal, and otherwise as lines."""

import time
from collections.abc import Callable

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from infra.terminal import printable
from rewardstream.launcher.console import console, show

QUIET_SECONDS = 1.0
"""Work that ends within this time shows nothing."""
_LINE_SECONDS = 5.0
_REDRAW_SECONDS = 0.1


class ProgressBar:
    """The display of one piece of work after another."""

    def __init__(self, write_line: Callable[[str], None] = show) -> None:
        self._write_line = write_line
        self._bar: Progress | None = None
        self._next_output: float | None = None

    def update(self, work: str, share: float) -> None:
        """Note that this share of the work is done. A share of 1 ends the work."""
        now = time.monotonic()
        if share >= 1:
            self.close()
            return
        if self._next_output is None:
            self._next_output = now + QUIET_SECONDS
        if now < self._next_output:
            return
        if not console.is_terminal:
            self._write_line(f"{work}: {share:.0%}")
            self._next_output = now + _LINE_SECONDS
            return
        if self._bar is None:
            columns = TextColumn("{task.description}", markup=False), BarColumn(16), TaskProgressColumn()
            self._bar = Progress(*columns, TimeRemainingColumn(), console=console, transient=True, auto_refresh=False)
            self._bar.add_task("", total=1)
            self._bar.start()
            console.show_cursor()  # A command that is interrupted meanwhile must not leave the cursor hidden.
        self._bar.update(self._bar.task_ids[0], description=printable(work), completed=share, refresh=True)
        self._next_output = now + _REDRAW_SECONDS

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = self._next_output = None
